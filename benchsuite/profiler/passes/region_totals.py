"""The calls and times of each region, summed over steps."""

from collections import Counter
from collections.abc import Sequence

from benchsuite.profiler.capture.outside.regions import RegionsOfStep
from benchsuite.profiler.trace.events import Trace
from benchsuite.profiler.trace.kernels import Charge
from benchsuite.results.profile import REGION, Region
from benchsuite.results.units import NS_PER_MS


class RegionTotals:
    def __init__(self) -> None:
        self._calls: Counter[int] = Counter()
        self._host_ns: Counter[int] = Counter()
        self._device_ns: Counter[int] = Counter()

    def add(self, step: RegionsOfStep) -> None:
        self._calls.update(step.calls)
        self._host_ns.update(step.host_ns)

    def add_kernels(self, step: RegionsOfStep, traces: Sequence[tuple[Trace, list[Charge]]]) -> None:
        """A kernel counts for each region that was open when it was launched."""
        ns_by_mark: list[int] = []
        for trace, charged in traces if step.marks else ():
            first = len(ns_by_mark)
            ns_by_mark += [0] * len(trace.marks)
            for _, launched_ns, share_ns in charged:
                if launched_ns is not None:
                    ns_by_mark[first + trace.mark_at(launched_ns)] += share_ns
        for marks, scope_ids in step.marks:
            self._device_ns.update(dict.fromkeys(scope_ids, sum(ns_by_mark[marks.start : marks.stop])))

    def regions(
        self, scope_ids: dict[str, int], steps: int, own_ms: dict[str, float] | None, *, on_host: bool
    ) -> list[Region]:
        """`own_ms` has the own time of each owner outside the model. It is None if kernel times are missing."""
        rows = []
        for name, scope_id in scope_ids.items():
            host_ms, device_ms = (ns[scope_id] / steps / NS_PER_MS for ns in (self._host_ns, self._device_ns))
            rows.append(
                Region(
                    name=name,
                    calls=self._calls[scope_id] / steps,
                    ms=host_ms if on_host else None if own_ms is None else device_ms,
                    self_ms=None if own_ms is None else own_ms.get(REGION + name, 0.0),
                    host_ms=None if on_host else host_ms,
                )
            )
        return [row for row in rows if self._host_ns[scope_ids[row.name]]]
