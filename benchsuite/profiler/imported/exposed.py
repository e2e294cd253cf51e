"""The time of each step of a trace in which collectives ran, and nothing else did."""

from collections import Counter
from collections.abc import Iterator

from benchsuite.profiler.imported.reading import Events
from benchsuite.profiler.imported.steps import Steps
from benchsuite.profiler.trace.kernels import shares_of, transfer_of
from benchsuite.results.units import NS_PER_MS


def _on_device(events: Events) -> Iterator[tuple[int, int]]:
    for kernel, share_ns in zip(events.kernels, shares_of(events.kernels), strict=True):
        if transfer_of(kernel.name) == "collective" and (launch := events.launches.get(kernel.launch_id)):
            yield launch[1], share_ns


def _on_host(events: Events) -> Iterator[tuple[int, int]]:
    """gloo's own threads run its collectives, and some operators inside them."""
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


def exposed_ms(events: Events, steps: Steps) -> list[float]:
    """One value for each of `steps.times_ms()`. It is empty if the trace has no collective."""
    times_ns, count = Counter[int](), len(steps.times_ms())
    for at_ns, length_ns in _on_device(events) if events.kernels else _on_host(events):
        times_ns[steps.index_at(at_ns) if count > 1 else 0] += length_ns
    return [times_ns[step] * count / steps.count / NS_PER_MS for step in range(count) if times_ns]
