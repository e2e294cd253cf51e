import sys
from functools import partial
from itertools import count

import pytest
import torch
from fake_clock import spend
from layers import indexed, nap, profiled, slept, timed
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

import benchsuite

X = torch.ones(2, 4)
pytestmark = pytest.mark.usefixtures("fake_clock")


class SlowData:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        spend(40)
        return X * 2


def slow_batches():
    while True:
        yield SlowData()[0]


def busy_batches():
    while True:
        yield many_calls(X)


def fetching_step(model, batches, loss=torch.sum):
    def step():
        output = model(X)
        next(batches)
        loss(output).backward()

    return step


@pytest.mark.parametrize("measure", [profiled, timed])
@pytest.mark.parametrize("source", [lambda: iter(DataLoader(SlowData())), slow_batches, lambda: iter(SlowData())])
def test_a_batch_fetched_between_forward_and_backward_is_not_the_loss(measure, source):
    model = nn.Linear(4, 4)
    profile = measure(model, fetching_step(model, source(), lambda output: nap(output, 25, 25).sum()), 2)
    assert slept(profile["data_ms"] or profile["unattributed_ms"], 40)
    assert slept(profile["loss_ms"], 50)
    assert sys.gettrace() is None


def test_a_batch_that_takes_many_python_calls_is_not_the_loss():
    model = nn.Linear(4, 4)
    profile = timed(model, fetching_step(model, busy_batches()), 2)
    assert slept(profile["unattributed_ms"], 40) and slept(profile["loss_ms"] or 0, 0)


@pytest.mark.parametrize("before", ["zero_grad", "the model", "another model", "a loader"])
def test_a_batch_is_found_after_other_work_that_follows_the_model(before):
    model, batches = nn.Linear(4, 4), slow_batches()
    work = {
        "zero_grad": torch.optim.SGD(model.parameters()).zero_grad,
        "the model": partial(model, X),
        "another model": partial(nn.Linear(4, 4), X),
        "a loader": partial(next, iter(DataLoader(range(9)))),
    }[before]
    profile = timed(model, fetching_step(model, ((work(), next(batches)) for _ in count())))
    assert slept(profile["unattributed_ms"], 40) and slept(profile["loss_ms"], 0)


def test_the_advice_is_about_the_data():
    model = nn.Linear(4, 4)
    first = benchsuite.profile(model, fetching_step(model, slow_batches()), 2).advise().findings[0]
    assert (first.kind, first.command) == ("work_outside_model", None)


def test_a_block_with_several_iterations_and_no_steps():
    model = nn.Linear(4, 4)
    step = fetching_step(model, slow_batches())
    step()
    with benchsuite.Profiler(model) as profiler:
        step(), step(), step()
    assert slept(indexed(profiler.profile)["unattributed_ms"], 120)


def test_a_batch_that_is_quick_or_only_sometimes_slow_is_not_the_loss():
    model = nn.Linear(4, 4)
    batches = (spend(60 if number == 3 else 0.3) for number in count())
    profile = timed(model, fetching_step(model, batches), 6)
    assert (profile["unattributed_ms"], profile["loss_ms"]) == pytest.approx((61.5 / 6, 0), abs=0.001)


def slow_matching(cost):
    spend(40)
    return cost.argmin(1)


def many_calls(cost):
    for _ in range(20_000):
        abs(1)
    return slow_matching(cost)


def criterion(outputs, match=slow_matching):
    index = match(outputs["boxes"][0].detach())
    return nap(outputs["boxes"][0][:, index], 0, 25).sum()


class Criterion(nn.Module):
    def forward(self, output):
        return criterion({"boxes": [output]})


@pytest.mark.parametrize("measure", [profiled, timed])
@pytest.mark.parametrize("loss", [Criterion(), lambda output: criterion({"boxes": [output]}, many_calls)])
def test_matching_inside_a_loss_function_is_the_loss(measure, loss):
    model = nn.Linear(4, 4)
    profile = measure(model, lambda: loss(model(X)).backward(), 2)
    assert profile["loss_ms"] >= 65 and slept(profile["unattributed_ms"], 0)


@torch.no_grad()
def batch_without_gradients():
    return SlowData()[0]


@pytest.mark.parametrize("fetch", [batch_without_gradients, partial(SlowData().__getitem__, 0)])
def test_matching_in_a_no_grad_block_is_the_loss_and_a_batch_after_it_is_not(fetch):
    model = nn.Linear(4, 4)

    def step():
        output = model(X)
        with torch.no_grad():
            index = slow_matching(output.abs())
        loss = output[:, index].sum() + Criterion()(output)
        fetch()
        loss.backward()

    profile = timed(model, step, 2)
    assert profile["loss_ms"] >= 105 and slept(profile["unattributed_ms"], 40)


def test_a_batch_is_found_in_a_function_that_gets_the_output():
    model = nn.Linear(4, 4)

    def finish(output):
        loss = nap(output, 25, 0).sum()
        SlowData()[0]
        loss.backward()

    profile = timed(model, lambda: finish(model(X)), 2)
    assert slept(profile["unattributed_ms"], 40) and slept(profile["loss_ms"], 25)


def test_clean_steps_have_no_trace_function_even_if_another_profiler_puts_it_back():
    model, seen = nn.Linear(4, 4), []

    def step():
        watched_at_start = sys.gettrace() is not None
        loss = model(X).sum()
        previous = sys.gettrace()
        sys.settrace(lambda *_: None)
        loss.backward()
        sys.settrace(previous)
        seen.append((watched_at_start, previous is not None))

    benchsuite.profile(model, step, 2)
    # The warm-up, counting, memory twice, and one clean step come before the two profiled steps.
    assert [watched for _, watched in seen[:6]] == [False] * 5 + [True]
    assert seen[-1] == (False, False) and not any(at_start for at_start, _ in seen)


def test_a_trace_function_of_the_user_stays_and_an_error_leaves_none():
    model, own = nn.Linear(4, 4), lambda *_: None
    sys.settrace(own)
    try:
        timed(model, fetching_step(model, count()))
        assert sys.gettrace() is own
    finally:
        sys.settrace(None)
    with pytest.raises(StopIteration), benchsuite.Profiler(model):
        fetching_step(model, iter(()))()
    assert sys.gettrace() is None


@pytest.mark.slow
def test_a_compiled_loss_is_not_compiled_again():
    torch._dynamo.reset()
    model, loss = nn.Linear(4, 4), torch.compile(lambda output: output.square().sum(), backend="aot_eager")
    step = fetching_step(model, slow_batches(), loss)
    step()
    frames = dict(counters["frames"])
    assert timed(model, step, 2)["loss_ms"] > 0
    assert dict(counters["frames"]) == frames
