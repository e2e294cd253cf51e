"""Runs ruptures' PELT search in its own process, because its import takes as long as reading a year of runs."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from math import log

from benchsuite.analysis.estimate import Array

# A new level needs this many runs, so one outlier is not a change.
LEAST_RUNS = 2
# In standard deviations squared, times the logarithm of the length. The usual BIC penalty has 2.
PENALTY = 3.0

# Takes signals in standard deviations, and returns a function that waits for the end index of each level.
Pelt = Callable[[list[Array]], Callable[[], list[list[int]]]]


def _ends(series: list[Array]) -> list[list[int]]:
    from ruptures import KernelCPD

    searches = (KernelCPD("linear", min_size=LEAST_RUNS).fit(values - values.mean()) for values in series)
    return [list(map(int, search.predict(pen=PENALTY * log(search.n_samples)))) for search in searches]


def _leave_signals_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _prepare() -> None:
    import_module("ruptures")


@contextmanager
def started() -> Iterator[Pelt]:
    # The pool ends its process with SIGTERM. If that came before the process had dropped our handler, it would be lost.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        pool = multiprocessing.get_context("fork").Pool(1, _leave_signals_to_the_parent)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    with pool:
        pool.apply_async(_prepare)
        yield lambda series: pool.apply_async(_ends, (series,)).get
