"""Finds the largest batch size that fits in memory: it starts near a prediction, and then bisects."""

import re
from collections.abc import Callable
from functools import cache
from math import ceil

from benchsuite.results.modes import BatchLimit, BatchSearch
from benchsuite.runner.messages import RunError

MOST_BATCH = 2**24
# The first trial after the predicted size is this share away from it. Each later one is twice as far.
FIRST_DISTANCE = 0.02
_OF_DEVICE = re.compile(r"CU(DA|BLAS|DNN|FFT)|HIP|XPU|MPS")


def _limit_of(error: RunError, *, on_host: bool) -> BatchLimit:
    """The host builds an accelerator's batch, and may run out of memory first."""
    if error.status != "oom":
        return "error"
    return "memory" if on_host or _OF_DEVICE.search(str(error)) else "host_memory"


def _next_size(best: int, bound: int | None, guess: int | None) -> int:
    """`best` has fitted, and `bound` has not."""
    usual = min(2 * best, MOST_BATCH) if bound is None else (best + bound) // 2
    if not guess:
        return usual
    if best < guess < (bound or MOST_BATCH + 1):
        return guess
    least = ceil(FIRST_DISTANCE * guess)
    if guess <= best:
        return min(best + max(best - guess, least), usual)
    assert bound is not None
    return max(bound - max(guess - bound, least), usual)


def search(
    trial: Callable[[int], float],
    start: int,
    longest_step_ms: Callable[[], float],
    predicted: Callable[[], int | None] = lambda: None,
    *,
    on_host: bool = True,
) -> tuple[BatchSearch, str]:
    """`trial` returns a step's milliseconds at a batch size, or raises RunError.

    The search stops if the next size's step is estimated to take over `longest_step_ms`. The second return value is
    the error of the smallest size that failed. If no size fits, that error is raised.
    """
    fitted: list[int] = []
    errors: dict[int, RunError] = {}
    limit: BatchLimit
    size, step_ms, predicted = start, 0.0, cache(predicted)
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
        size = _next_size(best, bound, predicted())
        if best and step_ms * size / best > longest_step_ms():  # A step's time may grow more slowly than its batch.
            size = min(size, 2 * best)
        if size == best:
            limit = "cap" if bound is None else _limit_of(errors[bound], on_host=on_host)
            break
        if best and step_ms * size / best > longest_step_ms():
            limit = "time"
            break
    found = BatchSearch(fitted=sorted(fitted), too_large=sorted(errors), limit=limit, memory_bytes=None)
    return found, str(errors[bound]) if bound else ""
