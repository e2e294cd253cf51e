import gc
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch
from counted import flops
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, Sleeper, by_name, eval_step, indexed, profiled, slept, timed, torch_state, train_step
from torch import nn
from torch._dynamo.utils import counters
from torch.utils import _python_dispatch

import benchsuite
from benchsuite.results.soundness import damage_in

X = torch.ones(4, 16, requires_grad=True)
LINEAR_FLOPS = 2 * 4 * 16 * 16


def in_new_thread(function, *args):
    outputs = []
    thread = threading.Thread(target=lambda: outputs.append(function(*args)))
    thread.start()
    thread.join()
    return outputs[0]


@pytest.fixture(params=["new thread", "executor", "multiprocessing", "queues"])
def elsewhere(request):
    """Calls a function in another thread, and returns its output."""
    if request.param == "new thread":
        yield in_new_thread
    elif request.param == "executor":
        with ThreadPoolExecutor(1) as pool:
            yield lambda function, *args: pool.submit(function, *args).result()
    elif request.param == "multiprocessing":
        with ThreadPool(1) as pool:
            yield lambda function, *args: pool.apply(function, args)
    else:
        jobs, outputs = queue.Queue(), queue.Queue()
        worker = threading.Thread(target=lambda: [outputs.put(job[0](*job[1])) for job in iter(jobs.get, None)])
        worker.start()
        yield lambda function, *args: jobs.put((function, args)) or outputs.get()
        jobs.put(None)
        worker.join()


def two_linears(elsewhere):
    return Fn(lambda m, x: m.a(x) + elsewhere(m.b, x), a=nn.Linear(16, 16), b=nn.Linear(16, 16))


def test_a_module_in_another_thread_has_its_flops_and_the_rest_is_marked(elsewhere):
    model = two_linears(elsewhere)
    made = benchsuite.profile(model, train_step(model, X), 2, operators=True, stacks=True, flow=True)
    profile = indexed(made)
    root, a, b = profile["layers"]
    assert (root["forward_flops"], root["backward_flops"]) == (4096, 8192)
    assert (b["calls"], b["forward_flops"], b["backward_flops"], b["output_shapes"]) == (1, 2048, 4096, [[4, 16]])
    assert (b["forward_ms"], b["peak_bytes"], b["saved_bytes"], root["bound"], b["bound"]) == (None,) * 5
    assert [layer["other_threads"] for layer in (root, a, b)] == [True, None, True]
    assert (a["uncounted"], a["backward_flops"]) == ([], 4096)
    assert "Other threads did work for b." in profile["notes"][0]
    lines = str(made).splitlines()
    assert [next(line for line in lines if name in line).count("≥") for name in ("Fn ", "a (Linear)")] == [6, 0]
    assert damage_in(made._record) is None
    assert sum(row["share"] for row in made.query("type").rows) == pytest.approx(1)
    assert by_name(made.query(step=1))["b"]["calls"] is None
    assert "yes" in made.query(columns=["other_threads"]).text() and made.advise().text()


def test_operators_outside_any_module_make_a_marked_lower_bound(elsewhere):
    model = Fn(lambda m, x: m.a(x) + elsewhere(m.b.forward, x), a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    profile = profiled(model, eval_step(model, X))
    assert (profile[""]["forward_flops"], profile[""]["uncounted"]) == (2048, ["operators in other threads"])
    assert "lower bounds" in profile["notes"][0]


@pytest.mark.usefixtures("fake_clock")
def test_backward_goes_to_the_layer_that_another_thread_ran(elsewhere):
    far = nn.Sequential(Sleeper(20, 30), Sleeper(0, 60))
    model = Fn(lambda m, x: m.last(elsewhere(m.far, m.first(x))), first=Sleeper(0, 90), far=far, last=Sleeper(0, 0))
    profile = timed(model, train_step(model, X))
    for path, ms in {"first": 90, "far.0": 30, "far.1": 60, "last": 0, "": 180}.items():
        assert slept(profile[path]["backward_ms"], ms), path
    assert slept(profile[""]["self_forward_ms"], 20)
    assert (profile["far.0"]["calls"], profile["far.0"]["forward_ms"]) == (1, None)


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=8))
def test_calls_that_run_at_once_are_each_counted_for_their_layer(calls):
    def forward(model, x):
        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(model.parts[part], x) for part, is_far in calls if is_far]
            near = [model.parts[part](x) for part, is_far in calls if not is_far]
            return sum(near + [future.result() for future in futures])

    model = Fn(forward, parts=nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))
    before = torch_state()
    profile = profiled(model, train_step(model, X))
    assert (torch_state(), sys.getprofile()) == (before, None)
    for part in range(4):
        count, linear = [each for each, _ in calls].count(part), profile[f"parts.{part}.0"]
        found = linear["calls"], linear["forward_flops"], linear["backward_flops"]
        assert found == (count, count * LINEAR_FLOPS, 2 * count * LINEAR_FLOPS)


def test_a_model_that_runs_only_in_another_thread_has_flops_and_no_times(elsewhere):
    model = nn.Sequential(nn.Linear(16, 16))
    profile = profiled(model, lambda: elsewhere(model, X))
    found = [profile[""][name] for name in ("calls", "forward_flops", "forward_ms", "peak_bytes")]
    assert found == [1, 2048, None, None]
    assert "Other threads" in profile["notes"][0]


def test_a_backward_in_another_thread_is_noted(elsewhere):
    model = nn.Sequential(nn.Linear(16, 16))
    profile = profiled(model, lambda: elsewhere(model(X).sum().backward))
    assert (profile["0"]["backward_flops"], profile["0"]["other_threads"]) == (None, True)


def test_another_model_in_another_thread_leaves_no_mark(elsewhere):
    model, other = nn.Linear(16, 16), nn.Linear(16, 16)
    profile = profiled(model, lambda: (elsewhere(train_step(other, X)), model(X)))
    assert (profile[""]["forward_flops"], profile[""]["other_threads"], profile["notes"]) == (2048, None, [])


def test_a_thread_that_keeps_running_the_whole_model_adds_nothing_and_leaves_torch_as_it_was():
    model, done = nn.Sequential(nn.Linear(16, 16), Sleeper(20)), threading.Event()

    def serve():
        while not done.is_set():
            model(X)

    server = threading.Thread(target=serve)
    server.start()
    try:
        profile = profiled(model, lambda: (time.sleep(0.03), model(X)))
    finally:
        done.set()
        server.join()
    assert (profile[""]["calls"], profile[""]["forward_flops"], profile[""]["other_threads"]) == (1, 2048, True)
    assert not _python_dispatch.is_in_torch_dispatch_mode()


def test_an_error_in_another_thread_passes_through():
    with ThreadPoolExecutor(1) as pool:
        model, widths = two_linears(lambda b, x: pool.submit(b, x[:, : next(widths)]).result()), iter([16, 3, 3])
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            benchsuite.profile(model, eval_step(model, X))
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
def test_a_compiled_module_in_another_thread_is_not_compiled_again(breaks):
    torch._dynamo.reset()
    inner = Fn(lambda m, x: m.linear(x.relu() if not breaks or x.sum() > 0 else x), linear=nn.Linear(16, 16))
    model = Fn(lambda m, x: in_new_thread(m.far, x), far=torch.compile(inner, backend="aot_eager"))
    step = train_step(model, X)
    step()
    frames = dict(counters["frames"])
    far = profiled(model, step)["far"]
    assert dict(counters["frames"]) == frames
    assert (far["opaque"], far["calls"], far["forward_flops"], far["backward_flops"]) == ("compiled", 1, 2048, 4096)


def test_replicas_count_for_the_modules_that_they_copy():
    def replica(module):
        copy = module._replicate_for_data_parallel()
        vars(copy).update(module._parameters)
        copy._modules = {name: replica(child) for name, child in module._modules.items()}
        return copy

    def forward(model, x):
        return torch.cat([in_new_thread(replica(model.module), half) for half in x.chunk(2)])

    model = Fn(forward, module=nn.Sequential(nn.Linear(16, 16)))
    linear = profiled(model, train_step(model, X))["module.0"]
    assert (linear["calls"], linear["forward_flops"], linear["backward_flops"]) == (2, 2048, 4096)


class Forking(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        future = torch.jit._async.fork(self.b, x)
        return self.a(x) + torch.jit._async.wait(future)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scripted", [False, True])
def test_a_fork_is_counted_in_full(scripted):
    model = nn.Sequential(torch.jit._script.script(Forking()) if scripted else Forking())
    forking = profiled(model, train_step(model, X))["0"]
    assert (forking["forward_flops"], forking["backward_flops"]) == (4096, 8192)
    assert bool(forking["other_threads"]) == scripted  # Outside TorchScript, a fork runs in the calling thread.
    assert bool(timed(model, train_step(model, X))["0"]["other_threads"]) == scripted


def test_a_recomputation_is_not_a_forward_call_in_the_profiled_thread():
    with ThreadPoolExecutor(1) as pool:
        model = Fn(
            lambda m, x: pool.submit(torch.utils.checkpoint.checkpoint, m.a, x, use_reentrant=False).result(),
            a=nn.Linear(16, 16),
        )
        layer = profiled(model, train_step(model, torch.ones(4, 16)))["a"]
    assert (layer["forward_flops"], layer["forward_ms"], layer["peak_bytes"]) == (2048, None, None)


def test_a_finalizer_that_waits_is_not_work_of_the_model():
    class Garbage:
        def __del__(self):
            threading.Event().wait(0)

    def forward(net, x):
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect(0)
        return net.a(x)

    model = Fn(forward, a=nn.Linear(16, 16))
    assert flops(model, eval_step(model, torch.ones(4, 16)))[0] == 2048


def test_the_standard_library_is_never_patched():
    def functions():
        return [dict(vars(kind)) for kind in (threading.Thread, threading.Event, queue.Queue, ThreadPoolExecutor)]

    before, seen = functions(), []
    model = Fn(lambda _, x: seen.append(functions() == before))
    profiled(model, eval_step(model, X))
    assert seen and all(seen)


def test_the_users_profile_function_stays():
    def own(*_):
        pass

    model = Fn(lambda _, x: seen.append(sys.getprofile()) or x + 1)
    seen = []
    sys.setprofile(own)
    try:
        flops(model, eval_step(model, X))
        assert (seen, sys.getprofile()) == ([own], own)
    finally:
        sys.setprofile(None)
