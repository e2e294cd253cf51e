"""tfprof's three checkers, built on a profile's queries and advice."""

from collections.abc import Callable, Iterator

from benchsuite.errors import UsageError
from benchsuite.profiler.advice.profiled_run import MAX_EVIDENCE, measured
from benchsuite.profiler.finished import Profile
from benchsuite.profiler.query.options import View

LOW_UTILIZATION = 0.5
_OPERATION_FINDINGS = ("layout_conversions", "unfused_attention", "host_synchronisation", "gradients_in_eval")
_EXPENSIVE: dict[str, tuple[View, str]] = {
    "operation type": ("operator", "total_ms"),
    "scope": ("tree", "self_ms"),
    "code line": ("line", "total_ms"),
}


def _utilization(profile: Profile) -> Iterator[str]:
    record = profile._record
    if record.device != "cpu":
        busy_ms = measured(record.device_busy_ms)
        share = min(busy_ms / (record.clean_step_ms or record.step_ms), 1.0)
        yield f"device: {record.device} {'low ' * (share < LOW_UTILIZATION)}utilization: {share:.2f}"


def _expensive(profile: Profile) -> Iterator[str]:
    for what, (view, column) in _EXPENSIVE.items():
        try:
            rows = profile.query(view, within=".*", order_by=column, top=MAX_EVIDENCE, columns=[column]).rows
        except UsageError as error:
            yield f"Not checked: {what}s. {error}"
        else:
            ranked = enumerate(sorted((row for row in rows if row[column]), key=lambda row: -row[column]), 1)
            yield "\n".join(f"top {rank} {what}: {row['name']}, {row[column]:,.3f} ms" for rank, row in ranked)


def _operation_findings(profile: Profile) -> Iterator[str]:
    advice = profile.advise()
    for finding in advice.findings:
        if finding.kind in _OPERATION_FINDINGS:
            yield "\n".join([f"{finding.title}. {finding.remedy}", *finding.evidence])
    for reason in dict.fromkeys(advice.unchecked[kind] for kind in _OPERATION_FINDINGS if kind in advice.unchecked):
        yield f"Some checks were skipped. {reason}"


CHECKERS: dict[str, Callable[[Profile], Iterator[str]]] = {
    "AcceleratorUtilizationChecker": _utilization,
    "ExpensiveOperationChecker": _expensive,
    "OperationChecker": _operation_findings,
}
