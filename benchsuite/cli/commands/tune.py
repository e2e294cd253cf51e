"""`benchsuite tune`."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from benchsuite.cli.flags.aliases import spelled_out, with_module, with_script_args
from benchsuite.cli.flags.files import merged, results_dir, site_settings
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import destination
from benchsuite.errors import UsageError
from benchsuite.settings import values
from benchsuite.settings.table import SETTINGS, SLURM, WORK, WORKERS, Setting

BUDGET_S, MIN_BUDGET_S = 600, 30
# The unchanged run is measured only to choose the candidates.
FIRST_RUN = {"processes": 1, "budget_s": 1.5}
EXAMPLES = """
    tune resnet50
    tune train.py --budget 20m -- --batch-size 64
    tune net.py:make -d cuda -t train --slurm
"""
_GROUPS = {
    "the search": [
        *common(
            SETTINGS["models"],
            Setting(
                "--budget",
                "the time for the whole search, such as 90s or 1h (default: 10m)",
                "T",
                values.time_span,
                dest="tune_s",
            ),
            SETTINGS["json"].but("also write the answer to this file"),
            SETTINGS["keep_export"].but("if an exported model wins, copy it to this new folder"),
        ),
        *(SETTINGS[name] for name in ("module", "benchmark", "results_dir", "tag")),
    ],
    "the unchanged run": [
        *(setting.but(common=setting.name in ("device", "test", "bs")) for setting in (*WORK, *WORKERS)),
        *(
            SETTINGS[name].but(f"{SETTINGS[name].help.partition(' (')[0]}, in its first run")
            for name in ("processes", "steps")
        ),
    ],
    "Slurm": [setting for setting in SLURM if setting.name not in ("each_node", "nodelist")],
}


def main(arguments: Sequence[str]) -> int:
    parser = Parser("tune", "MODEL [flags] [-- ARGS]", EXAMPLES, _GROUPS)
    given = merged(with_module(parser.read(list(spelled_out(with_script_args(arguments))))))
    taken = {setting.name for group in _GROUPS.values() for setting in group} - {"models", "json", "processes", "steps"}
    settings = merged({name: value for name, value in site_settings().items() if name in taken}, FIRST_RUN, given)
    budget_s, json_file = given.get("tune_s", BUDGET_S), destination(given.get("json"))
    if len(given.get("models", ())) != 1:
        raise UsageError("Name one model, function or script. A script's own arguments go after `--`.")
    if budget_s < MIN_BUDGET_S:
        raise UsageError(f"--budget {budget_s:g}s is too short to confirm anything. Give at least {MIN_BUDGET_S}s.")

    from benchsuite import pipeline
    from benchsuite.cli.output.sweeps import Printer, waits
    from benchsuite.results import store
    from benchsuite.sweep import control, planning
    from benchsuite.sweep.plan import plan_of

    if json_file and not waits(settings):
        raise UsageError("--json needs the answer, so it cannot go with --no-wait. `status` shows it later.")
    [model], slurm = planning.models_of(settings), planning.slurm_of(settings, given)
    entry = planning.one_entry(model, settings, given, "The unchanged run")
    planning.check_ranks([entry], on_slurm=slurm is not None)
    planning.check_export_folder(entry.spec)
    # Two workers are alive at once, and one of them may compile.
    entry = replace(entry, tune_s=budget_s, memory_gb=2 * entry.memory_gb, minutes=entry.minutes + ceil(budget_s / 60))
    plan, printer = replace(plan_of([entry], slurm), tags=planning.tags_of(settings)), Printer(brief=False)
    executor = control.prepare(plan, results_dir(settings), printer)
    assert executor is not None
    outcome = pipeline.execute(executor, printer, wait=waits(settings))
    tuning = outcome.results[0].tuning if outcome.results else None
    if json_file and tuning:
        store.export_one(json_file, tuning)
    return printer.conclude(outcome, None) or int(bool(outcome.results) and not tuning)
