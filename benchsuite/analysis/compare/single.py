"""Compares two imported traces, or two saved profiles. Each comes from one process, so there is no interval."""

from collections import defaultdict

import numpy as np

from benchsuite.analysis.blame import Contrast
from benchsuite.analysis.estimate import Finding, is_large
from benchsuite.analysis.judgement import OTHER_NAMES, WORTH_NAMING, Judgement
from benchsuite.analysis.layers import LayerTimes
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result

# Two processes that run the same code can differ by this share.
BETWEEN_PROCESSES = 0.15
UNTESTED = f"Each side is one process, so only changes of over {BETWEEN_PROCESSES:.0%} are reported."
BY_OPERATORS = "The sides have no layers in common, so operators and kernels are compared instead."


def _operators(profile: ProfileRecord) -> LayerTimes | None:
    spent_ms: dict[str, float] = defaultdict(float)
    for rows in (*(layer.operators or () for layer in profile.layers), *(profile.outside_operators or {}).values()):
        for operator in (operator for operator in rows if operator.ms):
            spent_ms[operator.name] += operator.ms or 0.0
    return LayerTimes(list(spent_ms), list(spent_ms), np.array([list(spent_ms.values())])) if spent_ms else None


def judged(old: Result, new: Result, threshold: float) -> Judgement:
    assert old.timing and new.timing
    ratio = new.timing.median_ms / old.timing.median_ms
    finding: Finding = "inconclusive"
    (low, high), (new_low, new_high) = (
        np.percentile(each.samples_ms[0], [25, 75]) for each in (old.timing, new.timing)
    )
    if is_large(ratio, max(threshold, BETWEEN_PROCESSES)) and (new_low > high or new_high < low):
        finding = "slower" if ratio > 1 else "faster"
    for times_of, note in ((LayerTimes.of_profile, UNTESTED), (_operators, f"{UNTESTED} {BY_OPERATORS}")):
        before, after = (result.profile and times_of(result.profile) for result in (old, new))
        if before and after and (contrast := Contrast.of(before, after, old.timing.median_ms)).overlap:
            return Judgement(finding, contrast.largest(1 + BETWEEN_PROCESSES, WORTH_NAMING * threshold), note)
    return Judgement(finding, note=f"{UNTESTED} {OTHER_NAMES}")
