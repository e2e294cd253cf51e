"""The search of `bisect`, with scripted measurements."""

from itertools import pairwise
from math import log

import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import TEMPLATE

from benchsuite.analysis.environment import Benchmark
from benchsuite.analysis.estimate import Estimate
from benchsuite.errors import BenchsuiteError
from benchsuite.pairing.bisection import _Bisector
from benchsuite.pairing.trials import Failure, Subject, Trial
from benchsuite.results.comparison import Comparison

NAMES = [f"c{number}" for number in range(17)]
LINE = {later: [earlier] for earlier, later in pairwise(NAMES)}


class Scripted:
    """`times` has each version's time, or its error. The measurement number `wrong` gives the opposite answer."""

    def __init__(self, times, wrong=None):
        self.times, self.wrong, self.count = times, wrong, 0

    def run(self, *versions, is_enough=None):
        self.count += 1
        for name in versions:
            if isinstance(self.times[name], str):
                return Trial(versions, Failure(name, self.times[name]))
        if not is_enough:
            return Trial(versions)
        ratio = self.times[versions[1]] / self.times[versions[0]]
        ratio = 1.1 / ratio if self.count == self.wrong else ratio
        verdict = "slower" if ratio > 1.02 else "faster" if ratio < 0.98 else "same"
        found = Comparison(**Benchmark.shown(TEMPLATE.spec).as_fields, verdict=verdict, ratio=ratio)
        return Trial(versions, None, found, Estimate(log(ratio), 0.005, 5))


def search(times, parents=LINE, wrong=None):
    good, *_, bad = times
    subject = Subject(spec=TEMPLATE.spec, model_file=None, good=good, bad=bad, threshold=0.02, least_pairs=2)
    trials = Scripted(times, wrong)
    return _Bisector(subject, trials, lambda _: None).run(parents), trials.count


def slower_from(first):
    return {name: 1.1 if at >= first else 1 for at, name in enumerate(NAMES)}


@pytest.mark.parametrize("first", range(1, 17))
def test_each_of_16_is_found_in_six_measurements_and_despite_any_wrong_step(first):
    found, count = search(slower_from(first))
    assert (found.first_bad, found.range, found.ratio, count) == (
        NAMES[first],
        (NAMES[first - 1], NAMES[first]),
        1.1,
        6,
    )
    assert {search(slower_from(first), wrong=wrong)[0].first_bad for wrong in range(2, 6)} == {NAMES[first]}


@given(st.integers(1, 16), st.sets(st.integers(1, 15)))
def test_skipped_commits_leave_the_smallest_range_that_holds_the_cause(first, skipped):
    found, _ = search(slower_from(first) | {NAMES[at]: "no build" for at in skipped})
    before = max(set(range(first)) - skipped)
    after = min(set(range(first, 17)) - skipped)
    assert (found.range, found.candidates) == ((NAMES[before], NAMES[after]), NAMES[before + 1 : after + 1])
    assert found.first_bad == (NAMES[first] if after == before + 1 else None)


@pytest.mark.parametrize("cause", ["a1", "a2", "b1", "b2", "merge", "last"])
def test_the_cause_may_be_on_either_side_of_a_merge(cause):
    parents = {"a1": ["good"], "a2": ["a1"], "b1": ["older"], "b2": ["b1"], "merge": ["a2", "b2"], "last": ["merge"]}

    def contains(name):
        return name == cause or any(map(contains, parents.get(name, ())))

    assert (
        search({name: 1.1 if contains(name) else 1 for name in ("good", "older", *parents)}, parents)[0].first_bad
        == cause
    )


def test_the_commit_that_broke_the_run_is_told_from_one_that_fails_in_another_way():
    times = {
        name: f"failed: ValueError: no /tmp/{name}/x of size {at}" if at >= 11 else 1 for at, name in enumerate(NAMES)
    }
    found, _ = search(times | {"c8": "failed: SyntaxError"})
    assert (found.first_bad, found.ratio, list(found.skipped)) == ("c11", None, ["c8"])
    assert "ValueError" in found.error


def test_a_gradual_change_gives_only_a_range_and_two_changes_give_a_note():
    found, _ = search({name: 1.006**at for at, name in enumerate(NAMES)})
    assert (found.first_bad, found.range, "gradual" in found.notes[0]) == (None, ("c0", "c16"), True)
    found, _ = search({name: 1.06 ** (at >= 4) * 1.05 ** (at >= 12) for at, name in enumerate(NAMES)})
    assert (found.first_bad, "other versions may add" in found.notes[0]) == ("c4", True)


def test_the_ends_must_differ_and_the_good_one_must_run():
    for last, note in ((1, "not clearly slower"), (0.8, "is faster")):
        found, count = search(dict.fromkeys(NAMES, 1) | {"c16": last})
        assert (found.range, count, note in found.notes[0]) == (None, 1, True)
    with pytest.raises(BenchsuiteError, match="--good c0 does not run: it raised"):
        search(slower_from(3) | {"c0": "it raised"})
