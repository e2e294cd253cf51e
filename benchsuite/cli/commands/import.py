"""`benchsuite import`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchsuite.cli.flags.files import destination, results_dir, with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.errors import UsageError
from benchsuite.settings.setting import Setting
from benchsuite.settings.table import SETTINGS
from benchsuite.settings.values import whole

EXAMPLES = """
    import trace.json.gz
    import before.pt.trace.json --json old.json
"""
FLAGS = common(
    Setting("trace", "a .json or .json.gz file that torch.profiler wrote", "TRACE"),
    Setting("--name", "the model's name in the result (default: the file's name)", "NAME"),
    Setting("--steps", "the number of steps, if the trace does not mark them", "N", whole(1, 10**6)),
    Setting("--bs --batch-size", "the samples in a step, for the throughput", "N", whole(1, 10**9)),
    SETTINGS["tag"],
    SETTINGS["results_dir"],
    SETTINGS["json"],
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("import", "TRACE [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    path, json_file = Path(flags["trace"]).expanduser(), destination(flags.get("json"))
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if json_file and json_file.exists() and json_file.samefile(path):
        raise UsageError("--json would replace the trace. Give it another name.")
    settings = with_site({name: flags[name] for name in ("results_dir", "tag") if name in flags})

    from benchsuite.profiler.imported.record import import_trace
    from benchsuite.report.text.run import run_text
    from benchsuite.results import store
    from benchsuite.results.spec import RunSpec
    from benchsuite.results.warnings import RunWarning, as_fields
    from benchsuite.sweep.saved_profiles import store_alone, timing_of

    imported = import_trace(path, flags.get("steps"))
    spec = RunSpec(
        model=flags.get("name") or path.name,
        kind="trace",
        test="train" if imported.trains else "eval",
        device=imported.record.device,
        batch_size=flags.get("bs"),
        precision=None,
        processes=1,
        profile="operators",
    )
    result = replace(
        store.new_result(spec, "ok"),
        timing=timing_of(imported.times_ms, spec.batch_size),
        profile=imported.record,
        imported=imported.totals,
        tags=settings.get("tag", {}),
        **as_fields(RunWarning("trace", text) for text in imported.warnings),
    )
    file = store_alone(result, results_dir(settings))
    if json_file:
        store.export(json_file, [result])
    print(f"{run_text(result)}\n\nResult: {file}")
    return 0
