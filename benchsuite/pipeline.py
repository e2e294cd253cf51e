"""What a run does: plan, execute, compare, report. Start reading here.

A single run is a sweep with one entry. Nothing here prints: the `Listener` is told what happens.
docs/architecture.md follows a run from here to the model's step.
"""

from pathlib import Path

from benchsuite.settings.table import Settings
from benchsuite.sweep import control
from benchsuite.sweep.entry import Executor
from benchsuite.sweep.listener import Listener, Outcome
from benchsuite.sweep.planning import plan_runs
from benchsuite.sweep.private import forget_secrets


def run(settings: Settings, given: Settings, results_dir: Path, listener: Listener) -> Outcome | None:
    """Returns None for a dry run. `given` has the settings without the defaults from benchsuite.toml."""
    plan = plan_runs(settings, given)  # One entry for each combination of models and flags.
    executor = control.prepare(plan, results_dir, listener, dry_run=settings.get("dry_run", False))
    if executor is None:
        return None
    return execute(executor, listener, wait=settings.get("wait", True))


def execute(executor: Executor, listener: Listener, *, wait: bool = True, redo_failed: bool = False) -> Outcome:
    """Run each entry that has no result, here or as a Slurm job. `sweep.entry.run_entry` runs one and measures it."""
    folder = executor.folder
    with listener.watching(folder) as observer:
        control.run(executor, observer, wait=wait, redo_failed=redo_failed)
    if folder.plan.slurm and not wait:
        listener.submitted(folder)
        return Outcome(folder, {})
    outcome = Outcome(folder, folder.results(listener.skipped))
    listener.executed(outcome)
    return finish(outcome, listener)


def finish(outcome: Outcome, listener: Listener) -> Outcome:
    """Once each entry has its result, compare the sweep with its baseline, and write its report."""
    folder = outcome.folder
    if outcome.succeeded:  # `resume --failed` has nothing to run.
        forget_secrets(folder)
    if folder.plan.is_single_run or folder.unfinished():
        return outcome
    # These import numpy and scipy, which a single run does not wait for.
    from benchsuite.report.writing import write_report
    from benchsuite.sweep.baselines import store_verdicts

    if folder.plan.baseline:
        outcome.verdicts = store_verdicts(folder, list(outcome.results.values()))  # analysis/verdict.py makes them.
        listener.compared(folder, outcome.verdicts)
    listener.reported(folder, write_report(folder, outcome.verdicts))
    return outcome
