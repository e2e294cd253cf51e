"""The exact counts of a step. They have no noise, so any change is reported."""

from benchsuite.results.comparison import Counter, CounterChange
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result


def _may_be_autotuned(result: Result, profile: ProfileRecord) -> bool:
    """An autotuner picks kernels by their times, so their number and their workspaces have noise."""
    if result.spec.compile_mode.startswith("max-autotune"):
        return True
    if profile.autotuned is None:
        return result.spec.device_type == "cuda"
    return profile.autotuned


def _counts(result: Result) -> dict[Counter, int | None]:
    counts: dict[Counter, int | None] = {}
    if (profile := result.profile) and profile.layers:
        root = profile.layers[0]
        counts["parameters"], counts["operators"] = root.params, profile.operator_calls
        is_fixed = not _may_be_autotuned(result, profile)
        counts["kernels"] = profile.kernel_launches if is_fixed else None
        if root.forward_flops is not None:
            counts["flops"] = root.forward_flops + (root.backward_flops or 0) + (root.recompute_flops or 0)
        if root.allocated_bytes is not None and is_fixed:
            counts["allocated_bytes"] = root.allocated_bytes + (root.backward_allocated_bytes or 0)
    return counts | {"graph_breaks": result.compilation.graph_breaks if result.compilation else None}


def counter_changes(old: Result, new: Result) -> list[CounterChange]:
    before, after = _counts(old), _counts(new)
    return [
        CounterChange(name=name, old=was, new=now)
        for name, was in before.items()
        if was is not None and (now := after.get(name)) is not None and was != now
    ]
