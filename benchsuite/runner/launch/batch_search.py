"""Finds the largest batch size that fits in memory: it doubles the size, and then bisects."""

from collections.abc import Callable
from typing import Literal

from benchsuite.results.modes import BatchSearch
from benchsuite.runner.launch.pool import RunError

MOST_BATCH = 2**24


def search(trial: Callable[[int], float], start: int, longest_step_ms: Callable[[], float]) -> tuple[BatchSearch, str]:
    """`trial` returns a step's milliseconds at a batch size, or raises RunError.

    The search stops if the next size's step is estimated to take over `longest_step_ms`. The second return value is
    the error of the smallest size that failed. If no size fits, that error is raised.
    """
    fitted: list[int] = []
    errors: dict[int, RunError] = {}
    limit: Literal["memory", "time", "error", "cap"]
    size, step_ms = start, 0.0
    while True:
        try:
            step_ms = trial(size)
            fitted.append(size)
        except RunError as error:
            # Running out of memory can look like any error. But until one size has run, the model may be broken.
            if not fitted and (error.status != "oom" or size == 1):
                raise
            errors[size] = error
        best, bound = max(fitted, default=0), min(errors, default=None)
        size = min(2 * best, MOST_BATCH) if bound is None else (best + bound) // 2
        if size == best:
            limit = "cap" if bound is None else "memory" if errors[bound].status == "oom" else "error"
            break
        if best and step_ms * size / best > longest_step_ms():
            limit = "time"
            break
    found = BatchSearch(fitted=sorted(fitted), too_large=sorted(errors), limit=limit, memory_bytes=None)
    return found, str(errors[bound]) if bound else ""
