"""Fills a table of steps from a trace's events, and makes its profile."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import accumulate, pairwise, repeat
from operator import add, itemgetter
from pathlib import Path

from benchsuite.profiler.imported import reading
from benchsuite.profiler.imported.owners import Owners
from benchsuite.profiler.imported.reading import STEP_PREFIX, Events, Thread
from benchsuite.profiler.step_table import Step, StepTable
from benchsuite.profiler.trace.events import Mark, Trace
from benchsuite.profiler.trace.kernels import Charge, charges, device_time, transfer_of
from benchsuite.profiler.trace.operators import OperatorTable, enclosing, split_by_owner
from benchsuite.results.modes import TraceTotals
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.units import NS_PER_MS


@dataclass(frozen=True)
class Imported:
    record: ProfileRecord
    totals: TraceTotals
    times_ms: list[float]
    trains: bool
    warnings: list[str]
    exposed_ms: list[float]


class Steps:
    """Divides a trace into steps, and times them. `stated` is their number, if the trace does not mark them."""

    def __init__(self, events: Events, main: Thread | None, charged: Sequence[Charge], stated: int | None) -> None:
        spans = [span for each in events.threads.values() for span in (*each.operators, *each.modules)]
        work_ns = sorted(span.start_ns for span in spans) or sorted(each.start_ns for each in events.launches.values())
        marked = [
            span
            for span in (events.threads[main].ranges if main else ())
            # A step that began just before the profiler stopped has no work.
            if span.name.startswith(STEP_PREFIX)
            and bisect_left(work_ns, span.start_ns) < bisect_left(work_ns, span.end_ns)
        ]
        self.are_marked = bool(marked)
        self.count = len(marked) or stated or 1
        first_kernel_ns = [kernel.start_ns for kernel in events.kernels[:1]]
        self._host_ns = [span.start_ns for span in marked] or work_ns[:1] or first_kernel_ns
        # When the host left the last step.
        self.returned_ns = max((span.end_ns for span in marked or spans), default=None)
        self._ends_ns = [*self._host_ns[1:], self.returned_ns or 0]
        self._first_ns = self._host_ns[0]
        self.start_ns = min(self._first_ns, *first_kernel_ns, *work_ns[:1])
        # A step is over when its last kernel is. The first starts once the work from before the trace is done.
        first_launch_id = min(events.launches, default=0)
        for kernel, launched_ns, _ in charged:
            if launched_ns is None and kernel.launch_id < first_launch_id:
                self._first_ns = max(self._first_ns, kernel.end_ns)
            else:
                step = self._index_at(kernel.end_ns if launched_ns is None else launched_ns)
                self._ends_ns[step] = max(self._ends_ns[step], kernel.end_ns)

    def _index_at(self, host_ns: int) -> int:
        return max(bisect_right(self._host_ns, host_ns) - 1, 0)

    @property
    def end_ns(self) -> int:
        return max(self.start_ns + 1, self._first_ns, *self._ends_ns)

    def times_ms(self) -> list[float]:
        edges_ns = [self._first_ns, *self._ends_ns]
        if any(later <= earlier for earlier, later in pairwise(edges_ns)):  # The steps overlap on several streams.
            edges_ns = [self._host_ns[0], self.end_ns]
        each = self.count / (len(edges_ns) - 1)
        return [max(later - earlier, 1) / each / NS_PER_MS for earlier, later in pairwise(edges_ns)]

    def exposed_ms(self, events: Events, charged: Sequence[Charge]) -> list[float]:
        """For each of `times_ms()`, the time in which only collectives ran. It is empty if the trace has none."""
        on_device = (
            (launched_ns, share_ns)
            for kernel, launched_ns, share_ns in charged
            if launched_ns is not None and transfer_of(kernel.name) == "collective"
        )
        times_ns, count = Counter[int](), len(self.times_ms())
        for at_ns, length_ns in on_device if charged else _gloo_alone(events):
            times_ns[self._index_at(at_ns) if count > 1 else 0] += length_ns
        if not times_ns:
            return []
        return [times_ns[step] * count / self.count / NS_PER_MS for step in range(count)]


def _gloo_alone(events: Events) -> Iterator[tuple[int, int]]:
    """Yield the start and length of each time in which gloo worked, and the step ran no operator.

    gloo's own threads run its collectives, and some operators inside them.
    """
    edges: list[tuple[int, str, int]] = []
    for thread in events.threads.values():
        spans = [("gloo", span) for span in (*thread.ranges, *thread.operators) if span.name.startswith("gloo:")]
        if any(span.name.startswith(("autograd::", "ProfilerStep#")) for span in (*thread.operators, *thread.ranges)):
            spans += [("aten", span) for span in thread.operators if span.name.startswith("aten::")]
        edges += [edge for kind, span in spans for edge in ((span.start_ns, kind, 1), (span.end_ns, kind, -1))]
    running, previous_ns = Counter[str](), 0
    for now_ns, kind, change in sorted(edges):
        if running["gloo"] > 0 >= running["aten"]:
            yield previous_ns, now_ns - previous_ns
        running[kind] += change
        previous_ns = now_ns


def _charges_by_thread(events: Events) -> dict[Thread | None, list[Charge]]:
    """Each kernel goes to the thread that launched it. The key is None if that thread ran no operator, or is unknown.

    Some traces give a launch another thread id than its operator has. The operator's own id then finds it.
    """
    operators: dict[int, tuple[Thread, int]] = {}
    if any(launch.thread not in events.threads for launch in events.launches.values()):
        operators = {
            span.operator_id: (thread, span.start_ns)
            for thread, each in events.threads.items()
            for span in each.operators
            if span.operator_id
        }
    by_thread: dict[Thread | None, list[Charge]] = defaultdict(list)
    for charge in charges(Trace(launches=list(events.launches.values()), kernels=events.kernels)):
        launch = events.launches.get(charge.kernel.launch_id)
        if launch and launch.thread in events.threads:
            by_thread[launch.thread].append(charge)
        elif launch and charge.kernel.operator_id in operators:
            thread, start_ns = operators[charge.kernel.operator_id]
            by_thread[thread].append(charge._replace(launched_ns=start_ns))
        else:
            by_thread[None].append(charge)
    return by_thread


def _at_operators(trace: Trace, charged: list[Charge]) -> list[Charge]:
    """Move each launch to the start of its operator, so that the kernel and the operator have the same scope."""
    moved = []
    for charge in charged:
        index = enclosing(trace.calls, charge.launched_ns)
        moved.append(charge if index is None else Charge(charge.kernel, trace.calls[index].start_ns, charge.share_ns))
    return moved


def _host_trace(events: Events, owners: Owners, steps: Steps) -> Trace:
    """Join the threads into one trace of all the steps.

    On a GPU, backward runs in a thread of its own while the main thread waits. So the host's scope is that of the
    thread that entered one last, and the main thread's if no other is in one. On a CPU, only the main thread counts.
    """
    threads = [thread for thread in owners.traces if events.kernels or thread == owners.main]
    marks, main_scope_id, of_others = [Mark(steps.start_ns, 0)], 0, dict[Thread, int]()
    switches = (zip(owners.traces[thread].marks, repeat(thread)) for thread in threads)
    for (time_ns, scope_id), thread in merge(*switches, key=lambda switch: switch[0].start_ns):
        if time_ns >= steps.end_ns:
            break
        if thread == owners.main:
            main_scope_id = scope_id
        else:
            of_others.pop(thread, None)
            if scope_id:
                of_others[thread] = scope_id
        marks.append(Mark(max(time_ns, steps.start_ns), scope_id or next(reversed(of_others.values()), main_scope_id)))
    marks.append(Mark(steps.end_ns, 0))
    launches = [launch for launch in events.launches.values() if launch.start_ns >= steps.start_ns]
    return Trace(marks, launches=launches, kernels=events.kernels, returned_ns=steps.returned_ns)


def _add_regions(table: StepTable, owners: Owners, charged: Sequence[Charge]) -> None:
    """A region has the host's time in its ranges, and the device's time for the kernels that were launched in them."""
    launched = sorted((launched_ns, share_ns) for _, launched_ns, share_ns in charged if launched_ns is not None)
    sums_ns = [0, *accumulate(share_ns for _, share_ns in launched)]
    for scope_id, spans in owners.regions.items():
        table.region_calls[scope_id] = len(spans)
        reached_ns = min(spans).start_ns
        for span in sorted(spans):
            start_ns, reached_ns = max(span.start_ns, reached_ns), max(span.end_ns, reached_ns)
            first, last = (bisect_left(launched, edge_ns, key=itemgetter(0)) for edge_ns in (start_ns, reached_ns))
            table.region_host_ns[scope_id] += reached_ns - start_ns
            table.region_device_ns[scope_id] += sums_ns[last] - sums_ns[first]


def _record(
    events: Events, owners: Owners, steps: Steps, by_thread: dict[Thread | None, list[Charge]]
) -> ProfileRecord:
    """The table has one row for all the steps, because a step's kernels can run while the host is in later steps."""
    scopes, on_host = owners.scopes, not events.kernels
    table = StepTable(scopes, "cpu" if on_host else "cuda", steps_per_row=steps.count)
    operators = OperatorTable(scopes, steps.count, on_host=on_host, summed=True)
    host = _host_trace(events, owners, steps)
    host_ns, device_ns = [0] * len(scopes), [0] * len(scopes)
    for scope_id, spent_ns in host.scopes_between(steps.start_ns, steps.end_ns):
        host_ns[scope_id] += spent_ns
    for thread, trace in (*owners.traces.items(), (None, Trace([Mark(0, 0)]))):
        if not on_host or thread == owners.main:
            of_thread = _at_operators(trace, by_thread.get(thread, []))
            operators.add_trace(trace, of_thread)
            device_ns = list(map(add, device_ns, device_time(trace, of_thread, len(scopes))[0]))

    charged = [charge for of_thread in by_thread.values() for charge in of_thread]
    step = Step([owners.calls[scope] for scope in scopes], host_ns)
    if not on_host:
        step = step._replace(device_ns=device_ns, idle_ns=max(sum(host_ns) - sum(device_ns), 0))
        table.activity.add(host, charged)
        table.kernel_counts.append(sum(charge.launched_ns is not None for charge in charged))
    table.add(step)
    _add_regions(table, owners, charged)

    layers = len(owners.paths)
    columns = table.columns(layers, backward=owners.has_backward) if owners.has_modules else {}
    columns["operators"], outside_operators = split_by_owner(operators.by_owner(), layers)
    record = table.record(columns | {"path": owners.paths, "type": owners.types})
    record.outside_operators = outside_operators
    return record


def _warnings(owners: Owners, unlaunched: list[Charge], steps: Steps, devices: int) -> Iterator[str]:
    yield "These steps ran under torch.profiler, which slows the host. Use `benchsuite run` for clean times."
    if not steps.are_marked:
        counted = "all of it is one step" if steps.count == 1 else f"its time is divided by {steps.count}"
        yield f"The trace marks no steps, so {counted}. Give --steps, or record with a schedule and prof.step()."
    if not owners.has_modules:
        yield "The trace has no nn.Module frames, so it has no layers. Record with with_stack=True."
    if unlaunched:
        total_ms = sum(charge.share_ns for charge in unlaunched) / NS_PER_MS
        yield (
            f"{len(unlaunched):,} device activities, of {total_ms:,.3f} ms together, were"
            " launched before the trace began or have no launch in it. They belong to no layer. The profile counts"
            " them as unattributed, and the step time leaves out those from before the trace."
        )
    if devices > 1:
        yield f"The trace has {devices} devices. Only the one with the most kernels counts."


def import_trace(path: Path, stated_steps: int | None = None, *, of_rank: bool = False) -> Imported:
    events = reading.read_events(path)
    devices = Counter(kernel.device for kernel in events.kernels)
    device = max(devices, key=devices.__getitem__, default=None)
    events.kernels = [kernel for kernel in events.kernels if kernel.device == device]
    owners, by_thread = Owners(events), _charges_by_thread(events)
    charged = [charge for of_thread in by_thread.values() for charge in of_thread]
    unlaunched = [charge for charge in charged if charge.launched_ns is None]
    steps = Steps(events, owners.main, charged, stated_steps)
    totals = TraceTotals(
        file=str(path),
        device_activities=len(events.kernels),
        busy_ms=None if device is None else sum(charge.share_ns for charge in charged) / NS_PER_MS,
        module_frames=sum(len(thread.modules) for thread in events.threads.values()),
        unlaunched=len(unlaunched),
        device_name=None if device is None else reading.device_name(path, device),
    )
    warnings = list(_warnings(owners, unlaunched, steps, len(devices)))
    if events.launches and device is None:
        warnings.append("The trace has calls to CUDA but no kernels, so these are the host's times.")
    if stated_steps and steps.are_marked and stated_steps != steps.count:
        warnings.append(f"--steps has no effect, because the trace marks its own {steps.count} step(s).")
    record = _record(events, owners, steps, by_thread)
    exposed = steps.exposed_ms(events, charged) if of_rank else []
    return Imported(record, totals, steps.times_ms(), owners.has_backward, warnings, exposed)
