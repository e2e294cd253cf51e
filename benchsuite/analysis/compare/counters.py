"""The exact counts of a step. They have no noise, so any change is reported."""

from benchsuite.results.comparison import Counter, CounterChange
from benchsuite.results.result import Result


def _counts(result: Result) -> dict[Counter, int | None]:
    counts: dict[Counter, int | None] = {}
    if (profile := result.profile) and profile.layers:
        root = profile.layers[0]
        counts["parameters"], counts["operators"] = root.params, profile.operator_calls
        counts["kernels"] = profile.kernel_launches
        if root.forward_flops is not None:
            counts["flops"] = root.forward_flops + (root.backward_flops or 0) + (root.recompute_flops or 0)
        if root.allocated_bytes is not None:
            counts["allocated_bytes"] = root.allocated_bytes + (root.backward_allocated_bytes or 0)
    return counts | {"graph_breaks": result.compilation.graph_breaks if result.compilation else None}


def counter_changes(old: Result, new: Result) -> list[CounterChange]:
    before, after = _counts(old), _counts(new)
    return [
        CounterChange(name=name, old=was, new=now)
        for name, was in before.items()
        if was is not None and (now := after.get(name)) is not None and was != now
    ]
