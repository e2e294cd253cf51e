"""Tests of the private interfaces of torch that the profiler leans on, so that a failure names what changed."""

import os
import subprocess
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchsuite.profiler.capture.torch_private import compiler, dispatcher, hooks, kineto, weights


def spy(calls):
    return lambda run: lambda *args, **kwargs: (calls.append(args), run(*args, **kwargs))[1]


def test_module_call_goes_through_the_class_s_compiled_call_impl():
    calls, module = [], nn.Identity()
    with hooks.MODULE_CALL.wrapped(spy(calls)):
        assert module(3) == 3
    assert calls == [(module, 3)]


def test_module_compile_sets_compiled_call_impl_on_the_instance():
    module = nn.Identity()
    module.compile(backend="eager")
    assert weights.inspect(module)[2] == "compiled"
    assert weights.compiled_original(torch.compile(module, backend="eager")) is module


def test_backward_and_grad_go_through_engine_run_backward():
    calls, x = [], torch.ones(1, requires_grad=True)
    with hooks.RUN_BACKWARD.wrapped(spy(calls)):
        (x * x).backward(retain_graph=True)
        torch.autograd.grad(x * x, x, create_graph=True)
    assert [hooks.creates_graph(args) for args in calls] == [False, True]


def test_nodes_are_numbered_in_order():
    x = torch.ones(1, requires_grad=True)
    number = hooks.next_node_number()
    assert hooks.node_number((x * 2).grad_fn) == number
    assert hooks.next_node_number() == number + 1
    assert type((x * 2).grad_fn.next_functions[0][0]) is hooks.AccumulateGrad


def test_the_running_node_is_known():
    needed, product = [], torch.ones(1) * torch.ones(1, requires_grad=True)
    product.grad_fn.register_prehook(lambda _: needed.extend(dispatcher.needed_gradients("aten::mul_backward")))
    product.backward()
    assert needed == [False, True]


def test_compiled_functions_have_a_compile_wrapper_frame():
    def where():
        return hooks.inside_compiled_function(sys._getframe(), stop_at=spy.__code__)

    compiled = torch.compile(where, backend="eager")
    with dispatcher.run_eagerly():
        assert (compiled(), where()) == (True, False)


def test_dynamo_counts_graphs_breaks_and_time():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    before = compiler.compiler_counts()
    torch.compile(broken, backend="eager")(torch.ones(2))
    after = compiler.compiler_counts()
    assert after["graphs"] - before["graphs"] == 2
    assert sum(after["breaks"].values()) - sum(before["breaks"].values()) == 1
    assert after["seconds"] > before["seconds"]


def test_kineto_reports_marks_operators_and_allocations_in_order():
    with kineto.traced(torch.device("cpu"), memory=True) as trace:
        kineto.leave_mark(4)
        torch.empty(100)
        kineto.leave_mark(5)
    assert [(call.name, trace.scope_id_at(call.start_ns)) for call in trace.calls] == [("aten::empty", 4)]
    assert [(event.size_bytes, trace.scope_id_at(event.start_ns)) for event in trace.allocations] == [
        (400, 4),
        (-400, 4),
    ]


def test_a_checkpoint_s_frame_takes_its_recomputation_first():
    calls, x = [], torch.ones(1, requires_grad=True)
    with hooks.NEW_CHECKPOINT.wrapped(spy(calls)):
        checkpoint(torch.sin, x, use_reentrant=False)
    assert calls[0][0].recompute_fn is calls[0][1]
    assert type(checkpoint(torch.sin, x, use_reentrant=True).grad_fn) is hooks.ReentrantCheckpoint


def test_optimizers_name_their_ranges():
    calls, optimizer = [], torch.optim.SGD(nn.Linear(1, 1).parameters())
    with hooks.ENTER_RANGE.wrapped(spy(calls)):
        optimizer.step()
        optimizer.zero_grad()
    assert tuple(args[0].name.removesuffix(args[0].name.partition("#")[2]) for args in calls) == hooks.OPTIMIZER_RANGES


def test_profiling_prints_nothing():
    script = (
        "import torch, benchsuite; m = torch.nn.Linear(4, 4); m(torch.ones(4)).sum().backward();"
        "benchsuite.profile(m, lambda: (m.zero_grad(), m(torch.ones(4)).sum().backward()), operators=True)"
    )
    env = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    assert subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, check=True).stderr == b""
