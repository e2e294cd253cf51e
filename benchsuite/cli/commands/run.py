"""`benchsuite run`. It reads the settings and writes the outputs, and `pipeline.run` does the work."""

import shutil
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.aliases import spelled_out, with_module, with_script_args
from benchsuite.cli.flags.files import merged, read_settings, results_dir, with_site
from benchsuite.cli.flags.parser import Parser
from benchsuite.cli.flags.paths import destination, refuse_to_replace_inputs, stored_path
from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_output
from benchsuite.results.store import read_checked, result_files
from benchsuite.settings.table import GROUPS, Settings

if TYPE_CHECKING:
    from benchsuite.sweep.listener import Outcome

EXAMPLES = """
    run resnet50 -d cuda -t eval
    run train.py -- --epochs 3
    run net.py:make -t train --bs 8,16,32
    run --all --slurm --baseline latest
"""


def main(arguments: Sequence[str]) -> int:
    return execute(arguments, prints_results=True)[0]


def execute(arguments: Sequence[str], *, prints_results: bool) -> "tuple[int, Outcome | None]":
    """Returns the exit status too. A list and a dry run have no outcome."""
    parser = Parser("run", "[MODEL ... | --all | --suite NAME] [flags] [-- ARGS]", EXAMPLES, GROUPS)
    flags = with_module(parser.read(list(spelled_out(with_script_args(arguments)))))
    if sum(word.partition("=")[0] == "--sweep" for word in takewhile(lambda word: word != "--", arguments)) > 1:
        raise UsageError("--sweep takes one file. Put all runs into it, each as a [[run]].")
    given = merged(read_settings(Path(flags["sweep"]).expanduser()) if "sweep" in flags else {}, flags)
    settings = with_site(given)
    refuse_to_replace_inputs(settings)
    json_file, junit_file = destination(settings.get("json")), destination(settings.get("junit"), "--junit")
    if settings.get("list"):
        from benchsuite.cli.output.listing import list_models
        from benchsuite.sweep.planning import models_dir_of, models_of, selectors_in

        chosen = given | {"models_dir": settings.get("models_dir")} | ({} if selectors_in(given) else {"all": True})
        list_models(models_of(chosen), models_dir_of(settings), json_file)
        return 0, None

    # --help and --list do not wait for these imports.
    from benchsuite import pipeline
    from benchsuite.cli.output.old_sweeps import shrink_old_sweeps
    from benchsuite.cli.output.sweeps import RunPrinter, waits
    from benchsuite.cli.output.views import Views
    from benchsuite.sweep.planning import passes_for_views

    views = Views.of(settings)
    if views and settings.get("profile") is False:
        raise UsageError("Profile views need the profile, so they cannot go with --no-profile.")
    if views:
        views.check_before(settings.get("steps"), wait=waits(settings))
    traces = Path(settings["profile_folder"]).expanduser() if settings.get("profile_folder") else None
    if not waits(settings):
        _refuse_outputs_without_waiting(json_file, junit_file, traces)
    printer = RunPrinter(settings, views, prints_results=prints_results)
    for_run = settings | passes_for_views(settings) | {"baseline": _baseline(settings)}
    if traces and not settings.get("dry_run"):
        traces.mkdir(parents=True, exist_ok=True)

    outcome = pipeline.run(for_run, given, results_dir(settings), printer)
    if outcome is None:
        return 0, None

    folder, status = outcome.folder, printer.conclude(outcome, json_file)
    if junit_file:
        from benchsuite.report.export.junit import report_junit
        from benchsuite.report.loading import sweep_report

        write_output(junit_file, report_junit(sweep_report(folder, outcome.verdicts)).encode())
    if traces:
        for trace in filter(Path.exists, map(folder.trace_path, range(len(folder.plan.entries)))):
            shutil.copyfile(trace, traces / f"{folder.plan.id}-{trace.name}")
    if views and waits(settings):
        status = max(status, views.write_after_run(folder))
    shrink_old_sweeps(folder, settings)
    return status, outcome


def _refuse_outputs_without_waiting(json_file: Path | None, junit_file: Path | None, traces: Path | None) -> None:
    if json_file:
        raise UsageError("--json needs the results, so it cannot go with --no-wait. `status --json` writes them later.")
    if junit_file:
        raise UsageError("--junit needs the results, so it cannot go with --no-wait. `report -o FILE.xml` writes them.")
    if traces:
        raise UsageError("--profile-folder needs the results, so it cannot go with --no-wait. Use --profile.")


def _baseline(settings: Settings) -> str | None:
    """Check the baseline now, so that a long sweep does not fail at its end."""
    from benchsuite.cli.output.comparisons import skipped

    name: str | None = settings.get("baseline")
    if name in (None, "latest"):
        return name
    path = stored_path(str(name), settings).absolute()
    if not (any(result_files(path, skipped)) if path.is_dir() else read_checked(path)):
        raise UsageError(f"--baseline: {path} holds no result.")
    return str(path)
