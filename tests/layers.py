"""Small modules and shorthands for the profiler's tests."""

import time
from functools import cache

import pytest
import torch
from fake_clock import FakeClock, spend
from torch import nn

import benchsuite
from benchsuite.pytree import leaves


class Fn(nn.Module):
    """A module from a function of (self, *inputs), and its children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class _Nap(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward_ms, backward_ms):
        context.backward_ms = backward_ms
        spend(forward_ms)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        spend(context.backward_ms)
        return gradient, None, None


def nap(x, forward_ms=0, backward_ms=0):
    return _Nap.apply(x, forward_ms, backward_ms)


class Sleeper(nn.Module):
    def __init__(self, forward_ms=0, backward_ms=0):
        super().__init__()
        self.forward_ms, self.backward_ms = forward_ms, backward_ms

    def forward(self, x):
        return nap(x, self.forward_ms, self.backward_ms)


def slept(measured_ms, ms):
    """Whether a time is that of `spend(ms)`. On the fake clock, the two must be equal."""
    if FakeClock.running:
        return round(measured_ms, 2) == round(ms, 2)
    # A sleep never ends early. The slack is for a busy machine, and is less than any sleep in these tests.
    return ms <= measured_ms < ms + 19


def eval_step(model, *args, **kwargs):
    def step():
        with torch.no_grad():
            model(*args, **kwargs)

    return step


def train_step(model, *args, **kwargs):
    def step():
        model.zero_grad()
        sum(tensor.sum() for tensor in leaves(model(*args, **kwargs), torch.Tensor)).backward()

    return step


def profiled(model, step, steps=1, **options):
    """The profile as a dict, with its layers by path too. Every profile must add up."""
    return indexed(benchsuite.profile(model, step, steps, **options))


def timed(model, step, steps=1):
    step()
    with benchsuite.Profiler(model) as profiler:
        for _ in range(steps):
            step()
            profiler.step()
    return indexed(profiler.profile)


def indexed(profile):
    data = profile.to_dict()
    own_ms = sum((layer["self_forward_ms"] or 0) + (layer["self_backward_ms"] or 0) for layer in data["layers"])
    assert own_ms + data["outside_ms"] == pytest.approx(data["step_ms"], rel=1e-9)
    items = [data[f"{name}_ms"] or 0 for name in ("loss", "optimizer", "device_idle", "unattributed")]
    items += [(data["device"] == "cpu" and data["data_ms"]) or 0, *(each["self_ms"] for each in data["regions"])]
    items += data["communication_ms"].values()
    assert sum(items) == pytest.approx(data["outside_ms"], rel=1e-9)
    return data | {layer["path"]: layer for layer in data["layers"]}


def torch_state():
    """The attributes of torch that the profiler patches while it runs."""
    return (
        nn.Module._compiled_call_impl,
        torch.autograd._engine_run_backward,
        torch.autograd.profiler.record_function.__enter__,
        torch.autograd.profiler.record_function.__exit__,
        torch.utils.checkpoint._CheckpointFrame.__init__,
        torch._C._len_torch_dispatch_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.autograd._profiler_enabled(),
        torch.autograd.is_multithreading_enabled(),
    )


@torch.library.custom_op("tests::dawdle", mutates_args=())
def dawdle(x: torch.Tensor, forward_ms: int, backward_ms: int) -> torch.Tensor:
    """Like `nap`, but inside an operator. It always sleeps, because Kineto has a clock of its own."""
    time.sleep(forward_ms / 1000)
    return x.clone()


dawdle.register_autograd(
    lambda context, gradient: (dawdle(gradient, context.ms, 0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "ms", inputs[2]),
)


@cache
def resnet18():
    """The model, and its profile in train with every pass."""
    import torchvision

    model = torchvision.models.resnet18()
    step = train_step(model, torch.randn(2, 3, 64, 64))
    return model, benchsuite.profile(model, step, 2, operators=True, stacks=True, flow=True, call_graph=True)


def by_name(table):
    return {row["name"]: row for row in table.rows}
