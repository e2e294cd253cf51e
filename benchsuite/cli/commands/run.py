"""`benchsuite run`. Most imports are inside functions, so that --help and --list are fast."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.aliases import spelled_out
from benchsuite.cli.flags.files import SELECTION, destination, merged, read_settings, results_dir, with_site
from benchsuite.cli.flags.parser import Parser
from benchsuite.cli.flags.runs import axes_of, fields_of, models_dir_of, passes_for_views, template_of, without
from benchsuite.cli.flags.stored import stored_path
from benchsuite.cli.output.comparisons import skipped, threshold_of, warn
from benchsuite.errors import UsageError
from benchsuite.settings.setting import Settings
from benchsuite.settings.table import GROUPS, SETTINGS
from benchsuite.zoo import registry

if TYPE_CHECKING:
    from benchsuite.sweep.plan import Plan
    from benchsuite.sweep.slurm.requests import Request

PLAN_ROWS = 40
EXAMPLES = """
    run resnet50 -d cuda -t eval
    run net.py:make -t train --bs 8,16,32
    run --all --slurm --baseline latest
"""


def main(arguments: Sequence[str]) -> int:
    parser = Parser("run", "[MODEL ... | --all | --suite NAME] [flags]", EXAMPLES, GROUPS)
    flags = parser.read(list(spelled_out(arguments)))
    given = merged(read_settings(Path(flags["sweep"]).expanduser()) if "sweep" in flags else {}, flags)
    settings = with_site(given)
    json_file = destination(settings.get("json"))
    if settings.get("list"):
        from benchsuite.cli.output.listing import list_models

        chosen = given | {"models_dir": settings.get("models_dir")} | ({} if _selectors(given) else {"all": True})
        list_models(_models(chosen), models_dir_of(settings), json_file)
        return 0

    from benchsuite.cli.output.old_sweeps import shrink_old_sweeps
    from benchsuite.cli.output.sweeps import run_and_report
    from benchsuite.cli.output.views import Views
    from benchsuite.report.text.sweep import plan_text
    from benchsuite.sweep.control import executor_of
    from benchsuite.sweep.folder import SweepFolder
    from benchsuite.sweep.slurm.executor import SlurmExecutor

    views = Views.of(settings)
    if views and settings.get("profile") is False:
        raise UsageError("Profile views need the profile, so they cannot go with --no-profile.")
    plan = _plan(settings | passes_for_views(settings), given)
    where = results_dir(settings)
    wait = settings.get("wait", True) or not plan.slurm
    if json_file and not wait:
        raise UsageError("--json needs the results, so it cannot go with --no-wait. `status --json` writes them later.")
    traces = Path(settings["profile_folder"]).expanduser() if settings.get("profile_folder") else None
    if traces and not wait:
        raise UsageError("--profile-folder needs the results, so it cannot go with --no-wait. Use --profile.")
    if views:
        views.check_before(len(plan.entries), settings.get("steps"), wait=wait)
    if plan.slurm or settings.get("dry_run"):
        print(plan_text(plan, None if settings.get("dry_run") else PLAN_ROWS))
    for cause in dict.fromkeys(filter(None, (entry.failure for entry in plan.entries))):
        warn(f"A model will count as failed: {cause}")
    plan, requests = _check_with_slurm(plan, where) if plan.slurm else (plan, None)
    if settings.get("dry_run"):
        return 0
    # Print a full report for each model that is named, but only one line for each run of a larger sweep.
    brief = bool(settings.get("all") or settings.get("suite") or settings.get("sweep") or plan.slurm)
    if traces:
        traces.mkdir(parents=True, exist_ok=True)
    folder = SweepFolder.create(where, plan)
    status = run_and_report(
        SlurmExecutor(folder, requests) if plan.slurm else executor_of(folder),
        brief=brief and len(plan.entries) > 1,
        json_file=json_file,
        wait=wait,
        layers=not (views and views.query and not views.output),
    )
    if traces:
        for trace in filter(Path.exists, map(folder.trace_path, range(len(plan.entries)))):
            shutil.copyfile(trace, traces / f"{plan.id}-{trace.name}")
    status = max(status, views.write_after_run(folder)) if views and wait else status
    shrink_old_sweeps(folder, settings)
    return status


def _selectors(settings: Settings) -> list[str]:
    return [key for key in SELECTION if settings.get(key)]


def _models(settings: Settings) -> list[str]:
    if len(_selectors(settings)) != 1:
        raise UsageError("Name one or more models, or give --all, or --suite NAME. --list shows the zoo.")
    private = models_dir_of(settings)
    named = settings.get("models") or (
        registry.names(private) if settings.get("all") else registry.suite(settings["suite"], private)
    )
    return without(named, settings.get("skip", []), private)


def _plan(settings: Settings, given: Settings) -> "Plan":
    """`given` has the flags and the sweep file, without the defaults from benchsuite.toml."""
    from benchsuite.sweep.plan import SlurmOptions, make_plan

    if not settings.get("slurm") and given.get("slurm") is not False:
        for key in (*fields_of(SlurmOptions, given), *({"wait"} & given.keys())):
            flag = "--no-wait" if key == "wait" else SETTINGS[key].flag
            raise UsageError(f"{flag} is for Slurm jobs. Add --slurm, or leave it out to run on this machine.")
    plan = make_plan(
        axes_of(_models(settings), settings, ["eval"] if settings.get("models") else []),
        template_of(settings),
        SlurmOptions(**fields_of(SlurmOptions, settings)) if settings.get("slurm") else None,
        has_timeout="timeout_s" in settings,
    )
    if "threshold" in given and not settings.get("baseline"):
        raise UsageError("--threshold is for a comparison. Add --baseline PATH or --baseline latest.")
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


def _check_with_slurm(plan: "Plan", where: Path) -> "tuple[Plan, list[Request]]":
    from benchsuite.sweep.slurm import client, requests, submit
    from benchsuite.sweep.slurm.nodes import partition_nodes

    assert plan.slurm is not None
    for key in plan.slurm.sbatch.keys() & requests.RESERVED:
        raise UsageError(f"--sbatch: benchsuite sets or relies on {key} to follow its jobs, so it cannot be changed.")
    nodes = partition_nodes(plan.slurm)
    plan = requests.within_memory(plan, nodes)
    wanted = requests.requests_for(plan, range(len(plan.entries)), nodes)
    for request in wanted:
        print(f"{len(request.entries):,} job(s) with {' '.join(client.as_flags(request.options))}")
    if hint := requests.idle_gpu_hint(plan, nodes):
        print(hint)
    submit.check(wanted, nodes, where)
    return plan, wanted
