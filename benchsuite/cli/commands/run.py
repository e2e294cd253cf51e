"""`benchsuite run`. Most imports are inside functions, so that --help and --list are fast."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.aliases import spelled_out
from benchsuite.cli.flags.files import merged, read_settings, results_dir, with_site
from benchsuite.cli.flags.outputs import destination, refuse_to_replace_inputs
from benchsuite.cli.flags.parser import Parser
from benchsuite.cli.flags.runs import (
    axes_of,
    models_dir_of,
    models_of,
    passes_for_views,
    selectors_in,
    slurm_of,
    template_of,
)
from benchsuite.cli.flags.scripts import for_scripts, with_module, with_script_args
from benchsuite.cli.flags.stored import stored_path
from benchsuite.cli.output.comparisons import skipped, threshold_of, warn
from benchsuite.errors import UsageError
from benchsuite.masking import masked_variables
from benchsuite.settings.setting import Settings
from benchsuite.settings.table import GROUPS, SETTINGS

if TYPE_CHECKING:
    from benchsuite.sweep.plan import Plan

PLAN_ROWS = 40
EXAMPLES = """
    run resnet50 -d cuda -t eval
    run train.py -- --epochs 3
    run net.py:make -t train --bs 8,16,32
    run --all --slurm --baseline latest
"""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("run", "[MODEL ... | --all | --suite NAME] [flags] [-- ARGS]", EXAMPLES, GROUPS)
    flags = with_module(parser.read(list(spelled_out(with_script_args(arguments)))))
    given = merged(read_settings(Path(flags["sweep"]).expanduser()) if "sweep" in flags else {}, flags)
    settings = with_site(given)
    refuse_to_replace_inputs(settings)
    json_file, junit_file = destination(settings.get("json")), destination(settings.get("junit"), "--junit")
    if settings.get("list"):
        from benchsuite.cli.output.listing import list_models

        chosen = given | {"models_dir": settings.get("models_dir")} | ({} if selectors_in(given) else {"all": True})
        list_models(models_of(chosen), models_dir_of(settings), json_file)
        return 0

    from benchsuite.cli.output.old_sweeps import shrink_old_sweeps
    from benchsuite.cli.output.sweeps import run_and_report
    from benchsuite.cli.output.views import Views
    from benchsuite.report.text.sweep import plan_text
    from benchsuite.sweep.control import executor_of
    from benchsuite.sweep.folder import SweepFolder

    views = Views.of(settings)
    if views and settings.get("profile") is False:
        raise UsageError("Profile views need the profile, so they cannot go with --no-profile.")
    plan = _plan(settings | passes_for_views(settings), given)
    where = results_dir(settings)
    wait = settings.get("wait", True) or not plan.slurm
    if json_file and not wait:
        raise UsageError("--json needs the results, so it cannot go with --no-wait. `status --json` writes them later.")
    if junit_file and not wait:
        raise UsageError("--junit needs the results, so it cannot go with --no-wait. `report -o FILE.xml` writes them.")
    traces = Path(settings["profile_folder"]).expanduser() if settings.get("profile_folder") else None
    if traces and not wait:
        raise UsageError("--profile-folder needs the results, so it cannot go with --no-wait. Use --profile.")
    if views:
        views.check_before(len(plan.entries), settings.get("steps"), wait=wait)
    if "device" not in settings and (plan.slurm or len(plan.entries) > 1):
        from benchsuite.cli.output.submitting import tell_about_idle_gpus

        tell_about_idle_gpus(plan)
    if plan.slurm or settings.get("dry_run"):
        print(plan_text(plan, None if settings.get("dry_run") else PLAN_ROWS))
    for cause in dict.fromkeys(filter(None, (entry.failure for entry in plan.entries))):
        warn(f"A model will count as failed: {cause}")
    if plan.baseline:
        from benchsuite.sweep.baselines import with_baselines

        plan = with_baselines(plan, where, lambda _: None)
    if plan.slurm:
        from benchsuite.cli.output.submitting import check_with_slurm
        from benchsuite.sweep.slurm.executor import SlurmExecutor
        from benchsuite.sweep.slurm.snapshot import with_sources

        plan, requests = check_with_slurm(plan, where)
    if settings.get("dry_run"):
        return 0
    # Print a full report for each model that is named, but only one line for each run of a larger sweep.
    brief = bool(settings.get("all") or settings.get("suite") or settings.get("sweep") or plan.slurm)
    if traces:
        traces.mkdir(parents=True, exist_ok=True)
    folder = SweepFolder.create(where, with_sources(plan) if plan.slurm else plan)
    status = run_and_report(
        SlurmExecutor(folder, requests) if plan.slurm else executor_of(folder),
        brief=brief and len(plan.entries) > 1,
        json_file=json_file,
        wait=wait,
        layers=not (views and views.query and not views.output),
    )
    if junit_file:
        from benchsuite.cli.output.sweep_end import write_junit

        write_junit(folder, junit_file)
    if traces:
        for trace in filter(Path.exists, map(folder.trace_path, range(len(plan.entries)))):
            shutil.copyfile(trace, traces / f"{plan.id}-{trace.name}")
    status = max(status, views.write_after_run(folder)) if views and wait else status
    shrink_old_sweeps(folder, settings)
    return status


def _plan(settings: Settings, given: Settings) -> "Plan":
    """`given` has the flags and the sweep file, without the defaults from benchsuite.toml."""
    from benchsuite.sweep.plan import make_plan
    from benchsuite.sweep.ranks import check_ranks

    models = models_of(settings)
    settings = for_scripts(models, settings, given)
    plan = make_plan(
        axes_of(models, settings, ["eval"] if settings.get("models") else []),
        template_of(settings),
        slurm_of(settings, given),
        has_timeout="timeout_s" in settings,
    )
    check_ranks(plan.entries, on_slurm=plan.slurm is not None)
    if plan.slurm and plan.slurm.each_node:
        from benchsuite.sweep.each_node import on_each_node

        plan = on_each_node(plan)
    for key in () if settings.get("baseline") else {"threshold", "fail_on"} & given.keys():
        raise UsageError(f"{SETTINGS[key].flag} is for a comparison. Add --baseline PATH or --baseline latest.")
    plan = replace(
        plan, tags=masked_variables(settings.get("tag", {})), fail_on=tuple(settings.get("fail_on", plan.fail_on))
    )
    return replace(plan, baseline=_baseline(settings), threshold=threshold_of(settings))


def _baseline(settings: Settings) -> str | None:
    """Check the baseline now, so that a long sweep does not fail at its end."""
    from benchsuite.results.gather import read_checked, result_files

    name: str | None = settings.get("baseline")
    if name in (None, "latest"):
        return name
    path = stored_path(str(name), settings).absolute()
    if not (any(result_files(path, skipped)) if path.is_dir() else read_checked(path)):
        raise UsageError(f"--baseline: {path} holds no result.")
    return str(path)
