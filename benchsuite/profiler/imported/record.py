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
from benchsuite.profiler.imported.reading import STEP_PREFIX, Events, Product, Span, Thread
from benchsuite.profiler.scopes import UNATTRIBUTED
from benchsuite.profiler.step_table import Step, StepTable
from benchsuite.profiler.trace.events import Allocation, Mark, Trace
from benchsuite.profiler.trace.kernels import Charge, charges, collective_kind, device_time, transfer_of
from benchsuite.profiler.trace.memory import memory_columns, memory_curve, step_peak_bytes
from benchsuite.profiler.trace.operators import OperatorTable, enclosing, outermost, split_by_owner
from benchsuite.profiler.trace.work import Counts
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
    host: str | None


def _pause_at_the_edges(spans: Sequence[Span], events: Events) -> int:
    """Each step may begin or end with a pause, such as for its batch. One of these lies outside all the work."""
    ordered = sorted(spans)
    ends_ns = list(accumulate((span.end_ns for span in ordered), max))
    longest_ns = max((span.start_ns - end_ns for span, end_ns in zip(ordered[1:], ends_ns, strict=False)), default=0)
    if not ordered:
        return 0
    work_ns = max([ends_ns[-1], *(kernel.end_ns for kernel in events.kernels)]) - ordered[0].start_ns
    return max(min(longest_ns, events.recorded_ns - work_ns), 0)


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
        # A trace without marks lasts from the first thing that its code does to the last.
        ranges = events.threads[main].ranges if main and not marked else []
        starts_ns = [*work_ns[:1], *(span.start_ns for span in ranges)]
        self._host_ns = [span.start_ns for span in marked] or ([min(starts_ns)] if starts_ns else first_kernel_ns)
        if not marked:
            self._host_ns[0] -= _pause_at_the_edges([*spans, *ranges], events)
        # When the host began the first step and the last one, and when it left that.
        self.start_ns, self.last_start_ns = self._host_ns[0], self._host_ns[-1]
        self.returned_ns = max((span.end_ns for span in marked or (*spans, *ranges)), default=None)
        self._ends_ns = [*self._host_ns[1:], self.returned_ns or 0]
        # A step is over when its last kernel is. The first starts once the work from before it is done.
        self._first_launch_id, self._first_ns = min(events.launches, default=0), self.start_ns
        own_starts_ns = []
        for charge in charged:
            kernel, launched_ns, _ = charge
            if self.is_earlier(charge):
                self._first_ns = max(self._first_ns, kernel.end_ns)
            else:
                step = self._index_at(kernel.end_ns if launched_ns is None else launched_ns)
                self._ends_ns[step] = max(self._ends_ns[step], kernel.end_ns)
                own_starts_ns.append(kernel.start_ns)
        self._first_ns = min([self._first_ns, *own_starts_ns])
        self.end_ns = max(self.start_ns + 1, self._first_ns + 1, *self._ends_ns)
        self.length_ns = self.end_ns - self._first_ns

    def is_earlier(self, charge: Charge) -> bool:
        """Whether a kernel was launched before the first step."""
        if charge.launched_ns is None:
            return charge.kernel.launch_id < self._first_launch_id
        return self.are_marked and charge.launched_ns < self.start_ns

    def _index_at(self, host_ns: int) -> int:
        return max(bisect_right(self._host_ns, host_ns) - 1, 0)

    def times_ms(self) -> list[float]:
        edges_ns = [self._first_ns, *self._ends_ns[:-1], self.end_ns]
        if any(later <= earlier for earlier, later in pairwise(edges_ns)):  # The steps overlap on several streams.
            edges_ns = [self._first_ns, self.end_ns]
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
        for at_ns, length_ns, *_ in on_device if charged else _gloo_alone(events):
            times_ns[self._index_at(at_ns) if count > 1 else 0] += length_ns
        if not times_ns:
            return []
        return [times_ns[step] * count / self.count / NS_PER_MS for step in range(count)]


def _gloo_spans(events: Events) -> list[Span]:
    every = (span for thread in events.threads.values() for span in (*thread.ranges, *thread.operators))
    return [span for span in every if span.name.startswith("gloo:")]


def _gloo_alone(events: Events) -> Iterator[tuple[int, int, str]]:
    """Yield the start, the length and the name of each time in which gloo worked, and the step ran no operator.

    gloo's own threads run its collectives, and some operators inside them.
    """
    spans = [("gloo", span) for span in _gloo_spans(events)]
    for thread in events.threads.values() if spans else ():
        if any(span.name.startswith(("autograd::", "ProfilerStep#")) for span in (*thread.operators, *thread.ranges)):
            spans += [("aten", span) for span in thread.operators if span.name.startswith("aten::")]
    edges = (
        edge for kind, span in spans for edge in ((span.start_ns, kind, 1, span.name), (span.end_ns, kind, -1, ""))
    )
    running, previous_ns, latest = Counter[str](), 0, ""
    for now_ns, kind, change, name in sorted(edges):
        if running["gloo"] > 0 >= running["aten"]:
            yield previous_ns, now_ns - previous_ns, latest
        running[kind] += change
        previous_ns, latest = now_ns, name if kind == "gloo" and name else latest


def _communication_ms(events: Events, steps: Steps, charged: Sequence[Charge]) -> float | None:
    """The time in a step in which a collective ran, with or without computing beside it."""
    on_device = [charge.kernel for charge in charged if transfer_of(charge.kernel.name) == "collective"]
    total_ns, reached_ns = 0, steps.start_ns
    for start_ns, end_ns in sorted(each[:2] for each in (on_device if events.kernels else _gloo_spans(events))):
        total_ns += max(min(end_ns, steps.end_ns) - max(start_ns, reached_ns), 0)
        reached_ns = max(reached_ns, end_ns)
    return total_ns / steps.count / NS_PER_MS or None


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


def _add_regions(table: StepTable, owners: Owners, steps: Steps, charged: Sequence[Charge]) -> None:
    """A region has the host's time in its ranges, and the device's time for the kernels that were launched in them."""
    launched = sorted((launched_ns, share_ns) for _, launched_ns, share_ns in charged if launched_ns is not None)
    sums_ns = [0, *accumulate(share_ns for _, share_ns in launched)]
    for scope_id, spans in owners.regions.items():
        table.region_calls[scope_id] = len(spans)
        reached_ns = steps.start_ns
        for span in sorted(span for span in spans if span.start_ns < steps.end_ns):
            start_ns, reached_ns = max(span.start_ns, reached_ns), max(min(span.end_ns, steps.end_ns), reached_ns)
            first, last = (bisect_left(launched, edge_ns, key=itemgetter(0)) for edge_ns in (start_ns, reached_ns))
            table.region_host_ns[scope_id] += reached_ns - start_ns
            table.region_device_ns[scope_id] += sums_ns[last] - sums_ns[first]


def _host_ns(events: Events, owners: Owners, steps: Steps, host: Trace) -> list[int]:
    """On a CPU, the time in which the step only waits for gloo is communication."""
    host_ns = [0] * len(owners.scopes)
    for scope_id, spent_ns in host.scopes_between(steps.start_ns, steps.end_ns):
        host_ns[scope_id] += spent_ns
    for start_ns, length_ns, name in () if events.kernels else _gloo_alone(events):
        for scope_id, ns in host.scopes_between(max(start_ns, steps.start_ns), min(start_ns + length_ns, steps.end_ns)):
            if owners.scopes[scope_id].layer == UNATTRIBUTED:
                host_ns[scope_id] -= ns
                host_ns[owners.collectives[collective_kind(name)]] += ns
    return host_ns


def _counted(products: Sequence[Product]) -> list[Product]:
    return outermost([each for each in products if each.flops is not None])


def _counts(events: Events, owners: Owners, steps: Steps) -> Counts:
    """The FLOPs of each scope in a step. An operator with no count is named, unless one inside it was counted."""
    counts = Counts(owners.scopes, saw_backward=owners.has_backward)
    for thread, trace in owners.traces.items():
        products = [each for each in events.threads[thread].products if steps.start_ns <= each.start_ns < steps.end_ns]
        counted = _counted(products)
        for each in counted:
            counts.work[trace.scope_id_at(each.start_ns)].flops += each.flops or 0
        starts_ns = [each.start_ns for each in counted]
        for each in outermost(products):
            if bisect_left(starts_ns, each.start_ns) == bisect_right(starts_ns, each.end_ns):
                counts.uncounted[trace.scope_id_at(each.start_ns)].add(each.name)
    for work in counts.work.values():
        work.flops = round(work.flops / steps.count)
    return counts


def _last_step(host: Trace, allocations: list[Allocation], steps: Steps) -> Trace:
    """Earlier steps free blocks from before the trace, whose sizes it may lack."""
    first = host.mark_at(steps.last_start_ns)
    marks = [Mark(steps.last_start_ns, host.marks[first].scope_id), *host.marks[first + 1 :]]
    inside = [each for each in allocations if steps.last_start_ns <= each.start_ns < steps.end_ns]
    return Trace(marks, allocations=inside)


def _record(
    events: Events, owners: Owners, steps: Steps, by_thread: dict[Thread | None, list[Charge]], counts: Counts | None
) -> ProfileRecord:
    """The table has one row for all the steps, because a step's kernels can run while the host is in later steps."""
    scopes, on_host = owners.scopes, not events.kernels
    table = StepTable(scopes, "cpu" if on_host else events.device_type, steps_per_row=steps.count)
    operators = OperatorTable(scopes, steps.count, on_host=on_host, summed=True)
    host = _host_trace(events, owners, steps)
    device_ns = [0] * len(scopes)
    for thread, trace in (*owners.traces.items(), (None, Trace([Mark(0, 0)]))):
        if not on_host or thread == owners.main:
            trace.calls = [call for call in trace.calls if steps.start_ns <= call.start_ns < steps.end_ns]
            of_thread = _at_operators(trace, by_thread.get(thread, []))
            operators.add_trace(trace, of_thread)
            for product in _counted(events.threads[thread].products) if thread else ():
                operators.add_flops(trace, product.start_ns, product.flops or 0)
            device_ns = list(map(add, device_ns, device_time(trace, of_thread, len(scopes), owners.collectives)[0]))

    charged = [charge for of_thread in by_thread.values() for charge in of_thread]
    step = Step([owners.calls[scope] for scope in scopes], _host_ns(events, owners, steps, host))
    if not on_host:
        step = step._replace(device_ns=device_ns, idle_ns=max(steps.length_ns - sum(device_ns), 0))
        table.activity.add(host, charged)
        table.kernel_counts.append(sum(charge.launched_ns is not None for charge in charged))
    table.add(step)
    _add_regions(table, owners, steps, charged)

    layers = len(owners.paths)
    columns = table.columns(layers, backward=owners.has_backward) if owners.has_modules else {}
    columns["operators"], outside_operators = split_by_owner(operators.by_owner(), layers)
    if counts and owners.has_modules:
        columns |= {
            name: each for name, each in counts.columns(layers).items() if name.endswith(("flops", "uncounted"))
        }
    allocations = events.allocations.get(None if on_host else events.kernels[0].device)
    last, steps_in_last = (
        _last_step(host, allocations, steps) if allocations else None,
        1 if steps.are_marked else steps.count,
    )
    if last and owners.has_modules:
        for name, values in memory_columns(last, scopes, layers, range(layers)).items():
            columns[name] = values if "peak" in name else [each // steps_in_last for each in values]
    record = table.record(columns | {"path": owners.paths, "type": owners.types})
    record.outside_operators = outside_operators
    if counts:
        record.uncounted = sorted(set().union(*counts.uncounted.values()))
    if last:
        record.peak_bytes = step_peak_bytes(last)
        record.memory_curve = memory_curve(last, scopes) if steps_in_last == 1 else None
    return record


def _warnings(
    owners: Owners, earlier: list[Charge], unlaunched: list[Charge], steps: Steps, devices: int
) -> Iterator[str]:
    yield "These steps ran under torch.profiler, which slows the host. Use `benchsuite run` for clean times."
    marking = "record with a schedule and prof.step()"
    if not steps.are_marked and steps.count == 1:
        yield f"The trace marks no steps, so all of it is one step. Give --steps, or {marking}."
    elif not steps.are_marked:
        yield f"The trace marks no steps, so its time is divided by {steps.count}. To time each one, {marking}."
    if not owners.has_modules:
        yield "The trace has no nn.Module frames, so it has no layers. Record with with_stack=True."
    for charged, what in (
        (earlier, "were launched before the first step. They are left out of the step and of the profile"),
        (unlaunched, "have no launch in the trace. They belong to no layer, and count as unattributed"),
    ):
        if charged:
            total_ms = sum(charge.share_ns for charge in charged) / NS_PER_MS
            yield f"{len(charged):,} device activities, of {total_ms:,.3f} ms together, {what}."
    if devices > 1:
        yield f"The trace has {devices} devices. Only the one with the most kernels counts."


def import_trace(path: Path, stated_steps: int | None = None, *, of_rank: bool = False) -> Imported:
    events = reading.read_events(path)
    devices = Counter(kernel.device for kernel in events.kernels)
    device = max(devices, key=devices.__getitem__, default=None)
    events.kernels = [kernel for kernel in events.kernels if kernel.device == device]
    owners, by_thread = Owners(events), _charges_by_thread(events)
    charged = [charge for of_thread in by_thread.values() for charge in of_thread]
    steps = Steps(events, owners.main, charged, stated_steps)
    by_thread = {thread: [each for each in some if not steps.is_earlier(each)] for thread, some in by_thread.items()}
    own = [charge for of_thread in by_thread.values() for charge in of_thread]
    counts = _counts(events, owners, steps) if events.has_shapes else None
    totals = TraceTotals(
        file=str(path),
        device_activities=len(events.kernels),
        busy_ms=None if device is None else sum(charge.share_ns for charge in charged) / NS_PER_MS,
        module_frames=sum(len(thread.modules) for thread in events.threads.values()),
        unlaunched=sum(charge.launched_ns is None for charge in charged),
        device_name=None if device is None else events.device_name(device),
        step_flops=sum(work.flops for work in counts.work.values()) if counts else None,
        communication_ms=_communication_ms(events, steps, own),
        graph_breaks=len(events.resumed) or None,
    )
    earlier, unlaunched = list(filter(steps.is_earlier, charged)), [each for each in own if each.launched_ns is None]
    warnings = [*_warnings(owners, earlier, unlaunched, steps, len(devices)), *events.warnings]
    if events.launches and device is None:
        warnings.append("The trace has calls to CUDA but no kernels, so these are the host's times.")
    if stated_steps and steps.are_marked and stated_steps != steps.count:
        warnings.append(f"--steps has no effect, because the trace marks its own {steps.count} step(s).")
    record = _record(events, owners, steps, by_thread, counts)
    exposed, host = steps.exposed_ms(events, own) if of_rank else [], events.facts.get("host_name")
    return Imported(
        record, totals, steps.times_ms(), owners.has_backward, warnings, exposed, str(host) if host else None
    )
