import gc
import threading
import tracemalloc
from dataclasses import dataclass
from itertools import count

import pytest
import torch
from fake_clock import spend
from layers import Fn, Sleeper, eval_step, indexed, nap, profiled, slept, timed, train_step
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutput

import benchsuite

pytestmark = pytest.mark.usefixtures("fake_clock")


def x():
    return torch.randn(2, 4, requires_grad=True)


def test_known_sleeps_are_reported_where_they_happen():
    model = nn.Sequential(Sleeper(forward_ms=30), nn.Sequential(Sleeper(backward_ms=50)), nn.Linear(4, 4))
    profile = profiled(model, train_step(model, x()), steps=3)
    expected = {"": (30, 50), "0": (30, 0), "1": (0, 50), "1.0": (0, 50), "2": (0, 0)}
    for path, (forward_ms, backward_ms) in expected.items():
        assert slept(profile[path]["forward_ms"], forward_ms), path
        assert slept(profile[path]["backward_ms"], backward_ms), path
    assert slept(profile["1"]["self_backward_ms"], 0)
    assert slept(profile["clean_step_ms"], 80)


def test_the_loss_the_optimizer_and_the_rest_have_their_own_rows():
    class SlowSGD(torch.optim.SGD):
        def step(self):
            spend(40)

    model = nn.Linear(4, 4)
    optimizer = SlowSGD(model.parameters())

    def step():
        spend(20)
        optimizer.zero_grad()
        nap(model(x()), 30, 30).sum().backward()
        optimizer.step()

    profile = timed(model, step, steps=2)
    assert slept(profile["unattributed_ms"], 20)
    assert slept(profile["loss_ms"], 60)
    assert slept(profile["optimizer_ms"], 40)


def test_what_was_not_measured_is_null():
    model = nn.Linear(4, 4)
    profile = timed(model, eval_step(model, x()))
    for field in ("backward_ms", "forward_sd_ms", "forward_flops", "peak_bytes", "saved_bytes", "host_forward_ms"):
        assert profile[""][field] is None
    for field in ("loss_ms", "optimizer_ms", "device_idle_ms", "slowdown", "uncounted"):
        assert profile[field] is None


@dataclass
class Box:
    value: torch.Tensor


@pytest.mark.parametrize(
    "pack", [lambda t: {"a": [t]}, lambda t: [t], Box, lambda t: BaseModelOutput(last_hidden_state=t)]
)
def test_backward_is_attributed_whatever_holds_the_output(pack):
    inner = Fn(lambda _, *, given: pack(nap(given, backward_ms=25)))
    model = Fn(lambda m, t: m.inner(given=t), inner=inner)
    assert slept(timed(model, train_step(model, x()))["inner"]["self_backward_ms"], 25)


def test_backward_through_an_in_place_change_of_a_view():
    def in_place(_, t):
        t[:, :2] += nap(t[:, 2:].clone(), backward_ms=25)
        return t

    model = nn.Sequential(nn.Linear(4, 4), Fn(in_place), nn.ReLU(inplace=True))
    assert slept(timed(model, train_step(model, x()))["1"]["backward_ms"], 25)


def test_accumulating_a_gradient_is_charged_to_the_parameter_s_owner():
    model = Fn(lambda m, t: t @ m.unused.weight, unused=nn.Linear(4, 4))
    model.unused.weight.register_post_accumulate_grad_hook(lambda _: spend(25))
    profile = timed(model, train_step(model, x()))
    assert profile["unused"]["calls"] == 0
    assert slept(profile["unused"]["self_backward_ms"], 25)
    assert slept(profile[""]["backward_ms"], 25)


def test_a_module_s_own_hooks_are_its_time():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_pre_hook(lambda *_: spend(20))
    model[0].register_forward_hook(lambda *_: spend(20))
    assert slept(timed(model, eval_step(model, x()))["0"]["forward_ms"], 40)


def test_a_module_list_holds_the_sum_of_its_children():
    model = Fn(lambda m, t: [block(t) for block in m.blocks], blocks=nn.ModuleList([Sleeper(20), Sleeper(20)]))
    blocks = timed(model, eval_step(model, x()))["blocks"]
    assert (blocks["calls"], blocks["self_forward_ms"]) == (0, 0)
    assert slept(blocks["forward_ms"], 40)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_shown_apart(reentrant):
    block = nn.Sequential(Sleeper(forward_ms=25), nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh())
    model = Fn(lambda m, t: checkpoint(m.block, t, use_reentrant=reentrant), block=block)
    profile = profiled(model, train_step(model, x()))
    sleeper, linear = profile["block.0"], profile["block.1"]
    assert sleeper["calls"] == 1
    assert all(slept(sleeper[field], 25) for field in ("forward_ms", "recompute_ms", "backward_ms"))
    assert slept(profile[""]["recompute_ms"], 25)
    assert slept(profile["block.3"]["backward_ms"], 0)
    assert (linear["forward_flops"], linear["recompute_flops"], linear["backward_flops"]) == (64, 64, 128)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_function_s_flops_are_recomputation_too(reentrant):
    model = Fn(lambda _, t: checkpoint(lambda t: (t @ t.T).tanh(), t, use_reentrant=reentrant))
    root = profiled(model, train_step(model, x()))[""]
    assert (root["forward_flops"], root["recompute_flops"], root["backward_flops"]) == (32, 32, 64)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_between_modules_is_the_caller_s(reentrant):
    def forward(model, t):
        return checkpoint(lambda t: model.last(nap(t @ t.T, forward_ms=25)), t, use_reentrant=reentrant)

    model = Fn(forward, last=nn.Tanh())
    profile = profiled(model, train_step(model, x()))
    assert slept(profile[""]["self_recompute_ms"], 25)
    assert slept(profile["last"]["backward_ms"], 0)
    assert (profile[""]["self_recompute_flops"], profile["last"]["recompute_flops"]) == (32, 0)


def test_work_on_every_other_step_counts_half():
    model = Fn(lambda _, counter: spend(60 * (next(counter) % 2)))
    profile = profiled(model, eval_step(model, count()), steps=4)
    assert slept(profile["step_ms"], 30)
    assert profile["slowdown"] == pytest.approx(1, abs=1e-4)
    assert "differ widely" in profile["notes"][0]


def test_a_graph_that_is_used_again_and_again_is_not_forgotten():
    model = nn.Sequential(Sleeper(backward_ms=1))
    with benchsuite.Profiler(model) as profiler:
        output = model(x())
        for _ in range(80):
            output.sum().backward(retain_graph=True)
    assert slept(indexed(profiler.profile)["0"]["backward_ms"], 80)


def test_a_wait_after_the_last_node_is_no_layer_s():
    """As DistributedDataParallel waits for its gradients."""
    model = nn.Linear(4, 4)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    model.weight.register_post_accumulate_grad_hook(lambda _: queue(lambda: spend(30)))
    profile = timed(model, train_step(model, x()))
    assert slept(profile[""]["backward_ms"], 0)
    assert slept(profile["unattributed_ms"], 30)


def test_a_forward_called_directly_goes_to_the_nearest_module_that_was_seen():
    child = Fn(lambda m, t: m.inner(nap(t, 20, 20)), inner=Sleeper(30, 30))
    model = Fn(lambda m, t: m.child.forward(t), child=child)
    profile = timed(model, train_step(model, x()))
    assert profile["child"]["calls"] == 0
    assert all(slept(profile[""][field], 20) for field in ("self_forward_ms", "self_backward_ms"))
    assert all(slept(profile["child.inner"][field], 30) for field in ("forward_ms", "backward_ms"))


def test_a_method_such_as_generate():
    model = nn.Sequential(Sleeper(20))
    profile = timed(model, lambda: [model[0](x()), model(x()), model(x())])
    assert (profile[""]["calls"], profile["0"]["calls"]) == (2, 3)
    assert slept(profile[""]["forward_ms"], 60)


def test_another_model_in_the_same_block_is_not_charged():
    model, other = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), Sleeper(25, 25))
    profile = profiled(model, lambda: other(model(x())).sum().backward())
    assert (profile[""]["forward_flops"], profile[""]["backward_flops"]) == (64, 128)
    assert slept(profile[""]["forward_ms"] + profile[""]["backward_ms"] + profile["loss_ms"], 0)
    assert slept(profile["unattributed_ms"], 50)


def test_another_thread_is_not_charged():
    model = nn.Sequential(Sleeper(25, 25))

    def step():
        thread = threading.Thread(target=lambda: model(x()).sum().backward())
        thread.start()
        thread.join()
        model(x())

    profile = timed(model, step)
    assert (profile["0"]["calls"], profile["0"]["backward_ms"]) == (1, None)
    assert slept(profile["0"]["forward_ms"], 25)


def test_several_backward_calls_count_each_once():
    model = nn.Sequential(Sleeper(backward_ms=20))

    def step():
        first, second = model(x()).sum(), model(x()).sum()
        first.backward(retain_graph=True)
        second.backward()
        first.backward()

    assert slept(timed(model, step)["0"]["backward_ms"], 60)


def test_the_backward_of_a_backward_belongs_to_the_same_layer():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())

    def step():
        given = x()
        (gradient,) = torch.autograd.grad(model(given).sum(), given, create_graph=True)
        gradient.square().sum().backward()

    linear = profiled(model, step)["0"]
    assert (linear["backward_flops"], linear["recompute_flops"]) == (5 * 64, 0)


def test_a_module_that_calls_itself_counts_each_interval_once():
    model = Fn(lambda m, t, depth: m(nap(t, 20, 20), depth - 1) if depth else t)
    root = timed(model, train_step(model, x(), 2))[""]
    assert root["calls"] == 3
    assert slept(root["forward_ms"], 40)
    assert slept(root["backward_ms"], 40)


def test_means_and_spreads_over_steps():
    always, late = (Fn(lambda _, ms: spend(ms)) for _ in range(2))
    model = Fn(lambda m, ms: (m.always(ms), ms > 100 and m.late(7)), always=always, late=late)
    with benchsuite.Profiler(model) as profiler:
        for ms in range(1, 121):
            model(ms)
            profiler.step()
        spend(1000)
    profile = indexed(profiler.profile)
    always = torch.arange(1.0, 121.0, dtype=torch.float64)
    for path, times in {"always": always, "late": 7 * (always > 100), "": always + 7 * (always > 100)}.items():
        assert profile[path]["forward_ms"] == pytest.approx(times.double().mean().item())
        assert profile[path]["forward_sd_ms"] == pytest.approx(times.double().std().item())
    assert (profile["steps"], profile["late"]["calls"]) == (120, pytest.approx(1 / 6))


def test_without_step_the_block_is_one_step():
    model = nn.Linear(4, 4)
    with benchsuite.Profiler(model) as profiler:
        for _ in range(3):
            model(x())
    assert (indexed(profiler.profile)["steps"], indexed(profiler.profile)[""]["calls"]) == (1, 3)


@pytest.mark.parametrize("marks_steps", [True, False])
def test_memory_does_not_grow_with_the_steps(marks_steps):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    step = train_step(model, x())
    held = []
    tracemalloc.start()
    with benchsuite.Profiler(model) as profiler:
        for steps in (100, 3000):
            for _ in range(steps):
                step()
                if marks_steps:
                    profiler.step()
            gc.collect()  # Empties Python's free lists.
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 8 * 3000  # Less than a pointer a step.


def test_the_profile_says_how_much_it_slows_the_model(monkeypatch):
    from benchsuite.profiler.capture.tracker import Tracker

    switch = Tracker.switch
    monkeypatch.setattr(Tracker, "switch", lambda self, scope_id: (spend(10), switch(self, scope_id)))
    model = Sleeper(forward_ms=5)
    profile = benchsuite.profile(model, eval_step(model, x()), steps=3)
    assert profile.to_dict()["slowdown"] > 2
    assert f"slowdown {profile.to_dict()['slowdown']:.2f}×" in str(profile)


def test_a_model_that_never_ran_is_said_so():
    assert "never seen running" in timed(nn.Linear(4, 4), lambda: None)["notes"][0]


def test_a_device_without_kernel_times_gets_host_times_and_nulls():
    model = nn.Sequential(nn.Linear(4, 4, device="meta"), Sleeper(20))
    profile = benchsuite.profile(model, eval_step(model, torch.empty(2, 4, device="meta")), 1).to_dict()
    _, linear, sleeper = profile["layers"]
    assert slept(sleeper["host_forward_ms"], 20)
    assert (linear["forward_flops"], linear["forward_ms"], linear["peak_bytes"]) == (64, None, None)
    assert (profile["outside_ms"], profile["limits"]) == (None, None)
    assert "host times only" in profile["notes"][0]
