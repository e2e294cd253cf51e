"""Prints a sweep's progress and summary, for `run`, `resume`, `status` and `cancel`."""

import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from benchsuite.cli.output.comparisons import skipped
from benchsuite.cli.output.progress import Display
from benchsuite.report.text.serving import servings
from benchsuite.report.text.sweep import serving_text, sweep_text
from benchsuite.results import store
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.sweep import control
from benchsuite.sweep.executor import Executor
from benchsuite.sweep.folder import Busy, SweepFolder
from benchsuite.sweep.private import forget_secrets


def command_for(verb: str, folder: SweepFolder) -> str:
    """A command to suggest. A user who started run.py in a checkout may have no `benchsuite` command."""
    program = ["benchsuite"] if shutil.which("benchsuite") else [sys.executable, "-m", "benchsuite"]
    return printable(f"`{shlex.join([*program, *verb.split(), str(folder.path)])}`")


def table_of(folder: SweepFolder, results: Mapping[int, Result], states: Mapping[int, str]) -> str:
    unreadable = dict.fromkeys(folder.finished() - results.keys(), "unreadable")
    return sweep_text(folder.plan, results, {**unreadable, **states})


def exit_status(folder: SweepFolder, results: Mapping[int, Result]) -> int:
    """0 if every entry has a result, none has failed, and at least one was measured."""
    measured = any(result.status == "ok" for result in results.values())
    failed = any(result.failed for result in results.values())
    return 0 if measured and not failed and len(results) == len(folder.plan.entries) else 1


def finish_sweep(folder: SweepFolder, results: Mapping[int, Result]) -> int:
    """Return a stopped sweep's exit status. If it is complete, compare it with its baseline and write its report."""
    status, plan = exit_status(folder, results), folder.plan
    if status == 0:  # `resume --failed` has nothing to run.
        forget_secrets(folder)
    single_run = len(plan.entries) == 1 and not (plan.slurm or plan.baseline)
    if single_run and status == 0:
        print(f"{command_for('report', folder)} writes an HTML report.", file=sys.stderr)
    if single_run or folder.unfinished():
        return status
    from benchsuite.cli.output.sweep_end import compare_with_baseline, write_report

    if plan.baseline:
        status = max(status, compare_with_baseline(folder, list(results.values())))
    if folder.is_packed:
        print(f"The sweep is packed. {command_for('report', folder)} writes its report.")
    else:
        write_report(folder)
    return status


def run_and_report(
    executor: Executor,
    *,
    brief: bool,
    json_file: Path | None,
    wait: bool = True,
    redo_failed: bool = False,
    layers: bool = True,
) -> int:
    """Without `layers`, a run's report leaves out its profile."""
    folder = executor.folder
    several = len(folder.plan.entries) > 1
    if several or folder.plan.slurm:
        print(printable(f"Sweep: {folder.path}"))
    try:
        with Display(folder, brief=brief, layers=layers) as display:
            control.run(executor, display, wait=wait, redo_failed=redo_failed)
    except Busy:
        raise
    except BaseException:
        if folder.plan.slurm:
            print(f"The submitted jobs continue. {command_for('cancel', folder)} cancels them.", file=sys.stderr)
        print(f"Finished runs are stored. {command_for('resume', folder)} runs the rest.", file=sys.stderr)
        raise
    if folder.plan.slurm and not wait:
        print(f"{command_for('status', folder)} shows the sweep's state.")
        return 0

    results = folder.results(skipped)
    if several or brief:
        print(f"\n{table_of(folder, results, {})}")
        print(printable(f"Results: {folder.path}"))
    elif results and results[0].status == "ok":
        for serving in servings(results.values()):
            print(serving_text(serving))
        print(printable(f"Result: {folder.result_path(0)}"))
        if results[0].trace_file:
            print(printable(f"Trace: {folder.trace_path(0)}"))
    elif results and results[0].status == "cancelled" and not folder.plan.slurm:
        print("The run was cancelled.", file=sys.stderr)
    if json_file:
        store.export(json_file, results.values())
    return finish_sweep(folder, results)
