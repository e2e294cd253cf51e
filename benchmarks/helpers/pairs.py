"""What the benchmarks share: interleaved timing, ratios with intervals, and verdicts on targets."""

import random
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))
missed = []


def seconds(work):
    started = perf_counter()
    work()
    return perf_counter() - started


def interleave(sides, rounds):
    """Each side is a function that returns a measurement. The order is reversed in every second round."""
    measured = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            measured[name].append(sides[name]())
    return measured


def with_interval(values):
    """The median, and its 95% bootstrap interval."""
    generator = random.Random(0)
    resampled = sorted(median(generator.choices(values, k=len(values))) for _ in range(2000))
    return median(values), resampled[50], resampled[-51]


def ratios(measured, side, base):
    return [one / other for one, other in zip(measured[side], measured[base], strict=True)]


def verdict(what, met):
    if not met:
        missed.append(what)
    return "met" if met else "MISSED"


def conclude():
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
