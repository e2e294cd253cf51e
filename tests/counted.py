"""Shorthands for the tests of FLOP counts."""

import torch
from layers import Fn, eval_step, train_step

from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.counting import count


def flops(model, step):
    """The forward and backward FLOPs. Every operator must have been counted."""
    counts = count(Tree(model), step)
    assert not counts.uncounted
    columns = counts.columns(len(list(model.modules())))
    return columns["forward_flops"][0], columns.get("backward_flops", [None])[0]


def forward_flops(function, *args, **kwargs):
    model = function if isinstance(function, torch.nn.Module) else Fn(lambda _, *a, **k: function(*a, **k))
    return flops(model, eval_step(model, *args, **kwargs))[0]


def training_flops(function, *args):
    model = Fn(lambda _, *a: function(*a))
    return flops(model, train_step(model, *args))


def uncounted(function, *args):
    model = function if isinstance(function, torch.nn.Module) else Fn(lambda _, *a: function(*a))
    return set().union(*count(Tree(model), eval_step(model, *args)).uncounted.values())
