"""Predicts a step's time from the probes' times, so that the machine's speed can be taken out of it."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from benchsuite.analysis.estimate import Array, Estimate
from benchsuite.results.result import Probes


def _logs(probes: Probes) -> Array:
    """A row for each process: the step, and then each probe."""
    return np.log([probes.step_ms, *(probes.probe_ms[name] for name in sorted(probes.probe_ms))]).T


def _excess(run: Array, others: Sequence[Array]) -> float:
    """How much longer the run's step took than a fit to the other runs predicts, as a logarithm."""
    from scipy.optimize import nnls  # This import is slow, and most comparisons do not need it.

    rows = np.concatenate(others)
    rows -= rows.mean(axis=0)
    # A slower probe cannot predict a faster step, so no weight is negative.
    weights = np.array([1, *-nnls(rows[:, 1:], rows[:, 0])[0]])
    return float(np.median(run @ weights) - np.mean([np.median(other @ weights) for other in others]))


def fitted(earlier: Sequence[Probes], new: Probes, known_sd: float) -> Estimate:
    """The error is how well each earlier run is predicted without it. The fit's own residuals would be too small."""
    runs = list(map(_logs, earlier))
    misses = [_excess(run, [*runs[:at], *runs[at + 1 :]]) for at, run in enumerate(runs)]
    return Estimate(_excess(_logs(new), runs), sqrt(np.mean(np.square(misses))), len(runs) - 1, known_sd)
