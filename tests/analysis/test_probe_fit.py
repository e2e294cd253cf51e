"""A step that follows several probes, none of which is enough alone."""

import numpy as np

from benchsuite.analysis.unpaired import fitted
from benchsuite.results.result import Probes


def run(random, factor=1.0, follows=True):
    matmul, python, copy = random.lognormal(0, 0.1, (3, 1)) * random.lognormal(0, 0.05, (3, 3))
    machine = matmul**1.5 * python**0.5 if follows else random.lognormal(0, 0.1)
    step_ms = 30 * factor * machine * random.lognormal(0, 0.02, 3)
    return Probes(step_ms=[*step_ms], probe_ms={"matmul": [*matmul], "python": [*python], "copy": [*copy]})


def estimates(factor, nights=10, **how):
    random = np.random.default_rng(0)
    return [fitted([run(random, **how) for _ in range(nights)], run(random, factor, **how), 0.01) for _ in range(100)]


def test_ten_percent_is_found_on_a_machine_that_varies_by_more():
    found = estimates(1.1)
    assert sum(one.finding(0.02, 0.01) == "slower" for one in found) >= 80
    assert abs(np.median([one.ratio for one in found]) - 1.1) < 0.01


def test_the_interval_holds_with_few_nights_and_with_probes_that_tell_nothing():
    for found in (estimates(1), estimates(1, 5), estimates(1, 5, follows=False)):
        assert sum(one.is_beyond(0, 0.05) for one in found) <= 8
