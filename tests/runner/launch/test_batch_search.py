import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchsuite.runner.launch.batch_search import MOST_BATCH, search
from benchsuite.runner.messages import RunError


def up_to(largest, status="oom"):
    def trial(size):
        if size > largest:
            raise RunError(status, f"no room for {size}")
        return float(size)

    return trial


@given(st.integers(1, 10**6), st.integers(1, 1024))
def test_finds_the_very_largest_from_any_start(largest, start):
    found, _ = search(up_to(largest), start, lambda: float("inf"))
    assert (found.fitted[-1], found.too_large[0], found.limit) == (largest, largest + 1, "memory")
    assert len(found.fitted + found.too_large) <= 2 * max(largest, start).bit_length() + 1


@given(st.integers(1, 10**6), st.floats(0.01, 10))
def test_a_wrong_prediction_changes_no_answer_and_a_right_one_saves_trials(largest, factor):
    found, _ = search(up_to(largest), 1, lambda: float("inf"), lambda: round(factor * largest))
    assert (found.fitted[-1], found.too_large[0]) == (largest, largest + 1)
    found, _ = search(up_to(largest), 1, lambda: float("inf"), lambda: largest)
    assert len(found.fitted + found.too_large) <= 4 + (largest // 50).bit_length()


def test_says_when_memory_was_not_the_limit():
    slow, _ = search(up_to(1000), 1, lambda: 100)
    assert (slow.fitted[-1], slow.limit) == (64, "time")
    endless, _ = search(up_to(2**40), 3, lambda: float("inf"))
    assert (endless.fitted[-1], endless.limit) == (MOST_BATCH, "cap")
    broken, error = search(up_to(5, "crashed"), 1, lambda: 100)
    assert (broken.fitted[-1], broken.limit, error) == (5, "error", "no room for 6")


@pytest.mark.parametrize(("status", "last"), [("oom", 1), ("failed", 8), ("unsupported", 8)])
def test_raises_if_nothing_runs(status, last):
    with pytest.raises(RunError, match=f"no room for {last}$"):
        search(up_to(0, status), 8, lambda: 100)
