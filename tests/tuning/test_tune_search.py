"""The search and its check, with real workers. Sleeps give the candidates known gains."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated import Network
from tunable import SCRIPT, WRONG, tuned, variable, with_trials

from benchsuite.profiler.advice.candidates import Candidate
from benchsuite.results.spec import RunSpec
from benchsuite.results.tuning import TIME_IS_UP
from benchsuite.runner.worker.recording import sketch
from benchsuite.tuning.checking import NOT_REPEATABLE, Checker
from benchsuite.tuning.search import Search, adds_nothing, is_decided
from benchsuite.tuning.trials import Trial

WORKERS = Candidate(name="workers", flags=(), settings={"loader_workers": 2}, how="", group="loader")
BF16 = Candidate(name="bf16", flags=(), settings={"precision": "amp_bf16"}, how="", group="", lowers_precision=True)
FUSED = Candidate(name="fused", flags=(), settings={"fused_optimizer": True}, how="", group="optimizer")
TRACED = Candidate(name="traced", flags=(), settings={"compile": True, "backend": "aot_eager"}, how="", group="")
GAINS = {"A": 1.5, "B": 3, "C": 4} | dict.fromkeys("DEFG", 0.9)


def failures(folder, candidates, script=SCRIPT):
    def check(trials, unchanged):
        checker = Checker(trials, 8, unchanged.spec)
        return {each.name: checker.check((each,), math.inf).failure for each in candidates}

    return with_trials(folder, check, script)


@pytest.mark.slow
def test_each_wrong_change_is_named_and_no_right_one(tmp_path):
    found = failures(tmp_path, [*map(variable, WRONG), WORKERS, BF16, FUSED, TRACED])
    assert [name for name, failure in found.items() if failure] == list(WRONG)
    assert "output 0 of call 1" in found["OUTPUT"] and "gradient of first.weight" in found["GRADIENT"]
    assert "batch 1 has other data" in found["ORDER"] and "loss of the first 8 steps" in found["LATER"]


@pytest.mark.slow
@pytest.mark.parametrize("line", ["model = Net()", "for number, (x, y)"])
def test_a_script_that_cannot_be_repeated_accepts_no_change_of_its_arithmetic(tmp_path, line):
    script = SCRIPT.replace(line, f"torch.manual_seed(time.time_ns())\n{line}")
    assert failures(tmp_path, [FUSED], script) == {"fused": NOT_REPEATABLE}


@pytest.mark.slow
def test_the_search_keeps_only_what_is_right_and_adds_something_and_a_second_one_repeats_no_trial(tmp_path):
    candidates = [variable("OUTPUT"), variable("RIGHT"), variable("SAME_GAIN")]
    found = tuned(tmp_path, candidates)
    assert found.flags[:2] == ["--env", "RIGHT=1"] and "OUTPUT=1" not in found.flags
    assert 1.3 < found.speedup < 2.1 and found.ci95[0] <= found.speedup <= found.ci95[1]
    assert found.step_ms[0] / found.step_ms[1] == pytest.approx(found.speedup)
    assert "computes something else" in found.tried[0].rejected and found.tried[2].speedup < 1.2
    assert replace(tuned(tmp_path, candidates), seconds=0) == replace(found, seconds=0)


class KnownTrials:
    """Each pair takes five seconds on its own clock, and a combination's speed-up is the product of `GAINS`."""

    spec, started_s, now_s = RunSpec(model="m"), 0.0, 0.0

    def compare(self, old, new, is_enough, deadline, careful=False):
        speedup, speedups = (
            math.prod(GAINS[each.name] for each in new) / math.prod(GAINS[each.name] for each in old),
            [],
        )
        while not (speedups and is_enough(speedups, 0)) and self.now_s + 5 <= deadline:
            self.now_s += 5
            speedups.append(speedup)
        if not speedups:
            return Trial(failure=TIME_IS_UP)
        ci95 = (0.99 * speedup, 1.01 * speedup) if len(speedups) > 1 else None
        return Trial(speedups=speedups, speedup=speedup, ci95=ci95, seconds=5.0 * len(speedups), step_ms=(speedup, 1))


def searched(monkeypatch, candidates, budget_s):
    trials = KnownTrials()
    monkeypatch.setattr("benchsuite.tuning.search.time", SimpleNamespace(monotonic=lambda: trials.now_s))
    exact = [replace(each, is_exact=True) for each in candidates]
    return Search(trials, Network().result(), budget_s, lambda _: None).run(exact)


def test_a_change_gets_the_gain_of_those_that_it_replaces_and_an_earlier_figure_says_so(monkeypatch):
    found = searched(monkeypatch, [variable("A"), variable("B"), replace(variable("C"), replaces=("B",))], 600)
    figures = [(each.name, each.speedup, each.measured_without) for each in found.changes]
    assert figures == [("A", 1.5, ["C"]), ("C", pytest.approx(4), [])]


def test_a_short_budget_leaves_time_to_confirm_a_winner(monkeypatch):
    found = searched(monkeypatch, list(map(variable, "ADEFG")), 35)
    assert found.flags == ["--env", "A=1"] and found.pairs >= 3
    assert "`ab` can measure them: --env A=1" in searched(monkeypatch, [variable("A")], 10).notes[0]


@pytest.mark.slow
def test_a_candidate_that_hangs_ends_with_the_budget(tmp_path):
    script = SCRIPT.replace("model = Net()", "time.sleep(600 * has('HANGS'))\nmodel = Net()")
    found = tuned(tmp_path, [variable("HANGS")], script, budget_s=12)
    assert (found.speedup, found.flags, found.ci95) == (1, [], None) and found.seconds < 60
    assert "too little time" in found.tried[0].rejected and "--budget" in found.notes[0]


@given(st.lists(st.integers(1, 9), min_size=4, max_size=4), st.integers(0, 10**6))
def test_a_sketch_sees_any_one_element_and_not_the_memory_format(shape, place):
    tensor = torch.arange(math.prod(shape)).float().view(shape).sin()
    assert torch.equal(sketch(tensor), sketch(tensor.contiguous(memory_format=torch.channels_last)))
    changed = tensor.clone()
    changed.view(-1)[place % tensor.numel()] += 2
    assert float((sketch(changed) - sketch(tensor)).norm()) == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize(
    ("speedups", "seconds", "decided"),
    [
        ([1.3], 1, True),
        ([0.9], 1, True),
        ([1.05], 99, False),
        ([1.06, 1.07], 1, True),
        ([1.025, 1.025], 1, False),
        ([1.09, 0.97, 1.04], 1, False),
        ([1.09, 0.97, 1.04], 99, True),
    ],
)
def test_a_close_candidate_gets_more_pairs(speedups, seconds, decided):
    assert is_decided(speedups, seconds) == decided


@pytest.mark.parametrize(
    ("speedups", "is_dropped"), [([0.96], True), ([1.0, 1.01], True), ([0.85, 1.15], False), ([1.03, 1.04], False)]
)
def test_a_change_that_had_won_is_dropped_only_if_its_pairs_agree(speedups, is_dropped):
    assert adds_nothing(speedups) == is_dropped
