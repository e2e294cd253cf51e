"""Prints a sweep's plan, progress, summary and verdicts, for `run`, `ab`, `resume`, `status` and `cancel`."""

import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.output.comparisons import add_to_step_summary, skipped, status_of, warn
from benchsuite.cli.output.progress import Display
from benchsuite.cli.output.views import Views
from benchsuite.machine import nvidia
from benchsuite.masking import masked
from benchsuite.report.text.serving import servings
from benchsuite.report.text.suite import Suite
from benchsuite.report.text.sweep import plan_text, serving_text, sweep_text
from benchsuite.results import store
from benchsuite.results.atomic import write_atomically
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.settings.table import Settings
from benchsuite.sweep.folder import Busy, SweepFolder
from benchsuite.sweep.listener import Listener, Outcome
from benchsuite.sweep.plan import Plan
from benchsuite.sweep.slurm.client import as_flags
from benchsuite.sweep.slurm.nodes import Node
from benchsuite.sweep.slurm.requests import Request

if TYPE_CHECKING:
    from benchsuite.sweep.baselines import SweepVerdicts

PLAN_ROWS = 40


def command_for(verb: str, folder: SweepFolder) -> str:
    """A command to suggest. A user who started run.py in a checkout may have no `benchsuite` command."""
    program = ["benchsuite"] if shutil.which("benchsuite") else [sys.executable, "-m", "benchsuite"]
    return printable(f"`{shlex.join([*program, *verb.split(), str(folder.path)])}`")


def table_of(folder: SweepFolder, results: Mapping[int, Result], states: Mapping[int, str]) -> str:
    unreadable = dict.fromkeys(folder.finished() - results.keys(), "unreadable")
    return sweep_text(folder.plan, results, {**unreadable, **states})


def print_plan(plan: Plan, nodes: Sequence[Node], *, dry_run: bool, has_default_device: bool) -> None:
    if has_default_device and (place := _place_with_idle_gpus(plan, nodes)):
        print(f"Hint: these runs use the CPU, although {place} has GPUs. Add -d cuda to use them.")
    if plan.slurm or dry_run:
        print(plan_text(plan, None if dry_run else PLAN_ROWS))
    for cause in dict.fromkeys(filter(None, (entry.failure for entry in plan.entries))):
        warn(f"A model will count as failed: {cause}")


def _place_with_idle_gpus(plan: Plan, nodes: Sequence[Node]) -> str | None:
    """A night on the CPUs is seldom what the owner of GPUs wants. A script chooses its own device."""
    if plan.slurm:
        return next((f"partition {node.partition}" for node in nodes if node.gpus), None)
    if len(plan.entries) > 1 and all(entry.spec.kind != "script" for entry in plan.entries) and nvidia.visible():
        return "this machine"
    return None


class Printer(Listener):
    """With `brief`, each run has one line and no report. Without `layers`, a run's report leaves out its profile."""

    def __init__(self, *, brief: bool = True, layers: bool = True) -> None:
        self.brief, self._layers = brief, layers
        self._is_submitted = False

    def planned(self, plan: Plan, nodes: Sequence[Node]) -> None:
        """Only `run` prints its plan."""

    def requested(self, requests: Sequence[Request]) -> None:
        for request in requests:
            print(f"{len(request.entries):,} job(s) with {masked(' '.join(as_flags(request.options)))}")

    @contextmanager
    def watching(self, folder: SweepFolder) -> Iterator[Display]:
        if len(folder.plan.entries) > 1 or folder.plan.slurm:
            print(printable(f"Sweep: {folder.path}"))
        try:
            with Display(folder, brief=self.brief, layers=self._layers) as display:
                yield display
        except Busy:
            raise
        except BaseException:
            if folder.plan.slurm:
                warn(f"The submitted jobs continue. {command_for('cancel', folder)} cancels them.")
            warn(f"Finished runs are stored. {command_for('resume', folder)} runs the rest.")
            raise

    def submitted(self, folder: SweepFolder) -> None:
        self._is_submitted = True
        print(f"{command_for('status', folder)} shows the sweep's state.")

    def skipped(self, cause: str) -> None:
        skipped(cause)

    def executed(self, outcome: Outcome) -> None:
        folder, results = outcome.folder, outcome.results
        if len(folder.plan.entries) > 1 or self.brief:
            print(f"\n{table_of(folder, results, {})}")
            print(printable(f"Results: {folder.path}"))
        elif results and results[0].status == "ok":
            for serving in servings(results.values()):
                print(serving_text(serving))
            print(printable(f"Result: {folder.result_path(0)}"))
            if results[0].trace_file:
                print(printable(f"Trace: {folder.trace_path(0)}"))
        elif results and results[0].status == "cancelled" and not folder.plan.slurm:
            warn("The run was cancelled.")

    def compared(self, folder: SweepFolder, verdicts: "SweepVerdicts") -> None:
        """Also writes the verdicts as Markdown."""
        from benchsuite.analysis.verdict import LATEST
        from benchsuite.report.export.markdown import comparison_markdown
        from benchsuite.report.text.comparison import comparison_text

        plan, comparisons = folder.plan, verdicts.comparisons
        for cause in verdicts.skipped:
            skipped(cause)
        if verdicts.error:
            warn(verdicts.error)
            return
        name = LATEST if verdicts.baseline == "latest" else verdicts.baseline
        suite = Suite.of_comparisons(("the baseline", "this sweep"), verdicts.compared)
        print(f"\nCompared with {printable(name)}:\n{comparison_text(comparisons, plan.threshold, suite)}")
        if added := sum(one.verdict == "added" for one in comparisons):
            print(f"{added} of {len(verdicts.results)} benchmark(s) had no baseline, so they were not checked.")
        if verdicts.absent and "missing" not in plan.fail_on:
            count = verdicts.absent
            print(f"{count} benchmark(s) of the baseline are missing from this sweep. `benchsuite compare` lists them.")
        if verdicts.baseline == "latest" and any(one.regressions(["slower"]) for one in comparisons):
            print("A slowdown is reported until it is fixed. If it is intended, run `benchsuite accept`.")
        markdown = comparison_markdown(comparisons, plan.threshold, suite)
        add_to_step_summary(markdown)
        with suppress(OSError):  # Another user's sweep can be read, but not written.
            write_atomically(folder.comparison, markdown.encode(errors="backslashreplace"))

    def reported(self, folder: SweepFolder, failure: str | None) -> None:
        if failure:
            warn(f"There is no report: {failure}")
        elif folder.is_packed:
            print(f"The sweep is packed. {command_for('report', folder)} writes its report.")
        else:
            print(printable(f"Report: {folder.report}"))

    def conclude(self, outcome: Outcome, json_file: Path | None) -> int:
        """Write the results with their verdicts, and return the exit status."""
        if self._is_submitted:
            return 0
        folder, verdicts = outcome.folder, outcome.verdicts
        if json_file:
            store.export(json_file, verdicts.results if verdicts else outcome.results.values())
        if folder.plan.is_single_run and outcome.succeeded and not self.brief:
            warn(f"{command_for('show', folder)} prints more, and `report` writes an HTML page.")
        status = 0 if outcome.succeeded else 1
        if verdicts:
            return max(status, 1 if verdicts.error else status_of(verdicts.comparisons, folder.plan.fail_on))
        return status


class RunPrinter(Printer):
    """For `run`, which also prints the plan. A caller in Python gets the results, so for it they are not printed."""

    def __init__(self, settings: Settings, views: Views | None, *, prints_results: bool) -> None:
        super().__init__(layers=not (views and views.query and not views.output))
        self._settings, self._views, self._prints_results = settings, views, prints_results

    def planned(self, plan: Plan, nodes: Sequence[Node]) -> None:
        settings = self._settings
        if self._views:
            self._views.check_count(len(plan.entries))
        # --metrics asks for TorchBench's lines.
        self.brief = not self._prints_results or (len(plan.entries) > 1 and not settings.get("metrics"))
        print_plan(plan, nodes, dry_run=settings.get("dry_run", False), has_default_device="device" not in settings)

    def executed(self, outcome: Outcome) -> None:
        if self._prints_results:
            super().executed(outcome)


def waits(settings: Settings) -> bool:
    return settings.get("wait", True) or not settings.get("slurm")
