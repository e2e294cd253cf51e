import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, Sleeper, eval_step, indexed, profiled, slept, timed, torch_state, train_step
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import benchsuite
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree


class Residual(nn.Sequential):
    def forward(self, x):
        out = super().forward(x * 1) * 1
        out += x
        return out


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(lambda x: nn.Sequential.forward(self, x * 1), x, use_reentrant=self.reentrant) * 1


class ReentrantCheckpointed(Checkpointed):
    reentrant = True


class Twice(nn.Module):
    def __init__(self, *children):
        super().__init__()
        self.listed = nn.ModuleList(children)

    def forward(self, x):
        for child in (*self.listed, *self.listed):
            x = child(x * 1)
        return x


def build(recipe, shared):
    if isinstance(recipe, tuple):
        return recipe[0](*(build(child, shared) for child in recipe[1]))
    return {
        "linear": lambda: nn.Linear(4, 4),
        "shared": lambda: shared,
        "norm": lambda: nn.LayerNorm(4),
        "dropout": lambda: nn.Dropout(0.3),
        "in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)),
    }[recipe]()


CONTAINERS = st.sampled_from([nn.Sequential, Residual, Checkpointed, ReentrantCheckpointed, Twice])
RECIPES = st.recursive(
    st.sampled_from(["linear", "shared", "norm", "dropout", "in place"]),
    lambda inner: st.tuples(CONTAINERS, st.lists(inner, min_size=1, max_size=3)),
    max_leaves=8,
)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@given(RECIPES, RECIPES)
def test_random_trees_are_unchanged_add_up_and_keep_nothing_attached(first, second):
    model = build((nn.Sequential, [first, "linear", second]), nn.Linear(4, 4))
    x, seen = torch.randn(3, 4, requires_grad=True), []

    def step():
        torch.manual_seed(0)
        model.zero_grad()
        x.grad = None
        output = model(x)
        output.square().sum().backward()
        seen.append([output.detach(), x.grad, *(parameter.grad for parameter in model.parameters())])

    before = torch_state(), [set(vars(module)) for module in model.modules()]
    profile = profiled(model, step, steps=2, operators=True)
    assert (torch_state(), [set(vars(module)) for module in model.modules()]) == before
    assert len(seen) == 3 * 2 + 4
    for later in seen[1:]:
        torch.testing.assert_close(later, seen[0], rtol=0, atol=0)

    root, layers = profile[""], profile["layers"]
    assert [layer["path"] for layer in layers] == [path for path, _ in model.named_modules()]
    assert root["params"] == sum(parameter.numel() for parameter in model.parameters())
    for field in (
        *("forward_ms", "backward_ms", "forward_flops", "backward_flops", "recompute_flops"),
        *("params", "allocated_bytes", "net_bytes", "saved_bytes", "moved_bytes"),
    ):
        assert sum(layer[f"self_{field}"] for layer in layers) == pytest.approx(root[field]), field
    linear_calls = sum(layer["calls"] for layer in layers if layer["type"] == "Linear")
    assert (root["forward_flops"], root["backward_flops"]) == (96 * linear_calls, 192 * linear_calls)
    for layer in layers:
        assert 0 <= layer["self_forward_ms"] <= layer["forward_ms"] <= root["forward_ms"]
        assert 0 <= layer["self_peak_bytes"] <= layer["peak_bytes"] <= root["peak_bytes"]
        assert not layer["calls"] or layer["peak_bytes"] <= layer["allocated_bytes"]


def operator_names(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as reference:
        step()
    return [event.name for event in reference.events() if event.name.startswith("aten::")]


def test_training_runs_the_very_same_operators():
    model = nn.Sequential(nn.Linear(4, 4), Residual(nn.Linear(4, 4), nn.ReLU(inplace=True)))
    step = train_step(model, torch.randn(2, 4))
    plain = operator_names(step)
    with benchsuite.Profiler(model):
        assert operator_names(step) == plain


def test_the_encoder_layer_keeps_its_fused_kernel():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    step = eval_step(model, torch.randn(2, 5, 16))
    with benchsuite.Profiler(model):
        assert "aten::_transformer_encoder_layer_fwd" in operator_names(step)
    profile = profiled(model, step, operators=True)
    assert "aten::_transformer_encoder_layer_fwd" in [operator["name"] for operator in profile[""]["operators"]]
    assert profile[""]["self_forward_flops"] == profile[""]["forward_flops"] > 0


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.a, self.b, self.breaks = nn.Linear(4, 4), nn.Linear(4, 4), breaks

    def forward(self, x):
        x = self.a(x).relu()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.b(x)


def compiled_whole(compile_, breaks):
    model = compile_(Block(breaks))
    return model, model, "", "a"


def compiled_but_given_plain(compile_, breaks):
    model = nn.Sequential(Block(breaks))
    return model, compile_(model), "", "0.a"


def compiled_child(compile_, breaks):
    model = nn.Sequential(compile_(Block(breaks)), nn.Tanh())
    return model, model, "0", "0.a"


def compiled_in_place(compile_, breaks):
    model = nn.Sequential(Block(breaks), nn.Tanh())
    model[0]._compiled_call_impl = compile_(model[0]._call_impl)  # All that Module.compile does.
    return model, model, "0", "0.a"


def compiled_forward(compile_, breaks):
    model = nn.Sequential(Block(breaks), nn.Tanh())
    model[0].forward = compile_(model[0].forward)
    return model, model, "0", "0.a"


def compiled_helper(compile_, breaks):
    helper = compile_(lambda block, x: block(x))
    model = Fn(lambda m, x: helper(m.block, x), block=Block(breaks))
    return model, model, "", "block.a"


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize(
    "arrange",
    [compiled_whole, compiled_but_given_plain, compiled_child, compiled_in_place, compiled_forward, compiled_helper],
)
def test_a_compiled_region_is_one_marked_row_and_is_not_compiled_again(arrange, breaks):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    model, runnable, region, inside = arrange(lambda f: torch.compile(f, backend=backend, fullgraph=not breaks), breaks)
    step = train_step(runnable, torch.randn(2, 4))
    step()
    before = backend.frame_count, dict(counters["graph_break"]), dict(counters["frames"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        profile = profiled(model, step, operators=True)
        only_timed = timed(model, step)
    assert (backend.frame_count, dict(counters["graph_break"]), dict(counters["frames"])) == before
    assert "compiled" in profile[region]["opaque"]
    assert (profile[region]["calls"], profile[region]["self_forward_flops"]) == (1, 128)
    assert profile[region]["self_backward_ms"] == profile[region]["backward_ms"] > 0
    assert (profile[inside]["forward_ms"], profile[inside]["calls"], profile[inside]["params"]) == (None, None, 20)
    assert only_timed[region]["calls"] == 1


def test_a_wholly_compiled_step_is_not_compiled_again():
    torch._dynamo.reset()
    backend, model = CompileCounterWithBackend("aot_eager"), Block()
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(2, 4)

    @torch.compile(backend=backend)
    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step(), step()
    frames = dict(counters["frames"])
    profile = profiled(model, step)
    assert dict(counters["frames"]) == frames
    assert "never seen running" in profile["notes"][0]
    assert profile[""]["forward_ms"] is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_child_is_an_opaque_leaf():
    script = torch.jit._script.script  # torch 2.16 has dropped the public name.
    model = nn.Sequential(script(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), nn.Linear(4, 4))
    profile = profiled(model, train_step(model, torch.randn(2, 4)))
    assert (profile["0"]["opaque"], profile["0"]["self_forward_flops"], profile["0"]["params"]) == ("script", 64, 20)
    assert profile["0"]["self_backward_ms"] > 0
    assert profile["0.0"]["forward_ms"] is None


@pytest.mark.parametrize("failing_call", range(1, 8))
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_in_any_pass_passes_through_and_leaves_nothing(failing_call, where):
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == failing_call:
            raise ZeroDivisionError

    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(fail) if where == "forward" else model[0].weight.register_hook(fail)
    before = torch_state()
    with pytest.raises(ZeroDivisionError):
        benchsuite.profile(model, train_step(model, torch.randn(2, 4)), steps=1, operators=True)
    assert torch_state() == before


def test_finished_steps_survive_an_interrupt():
    model, before = nn.Linear(4, 4), torch_state()
    with pytest.raises(KeyboardInterrupt), benchsuite.Profiler(model) as profiler:
        model(torch.randn(2, 4))
        profiler.step()
        model(torch.randn(2, 4))
        raise KeyboardInterrupt
    assert torch_state() == before
    assert (indexed(profiler.profile)["steps"], indexed(profiler.profile)[""]["calls"]) == (1, 1)


def test_no_hook_stays_on_a_graph_that_outlives_the_profiler():
    model = nn.Sequential(Sleeper(backward_ms=20), nn.Linear(4, 4))
    with benchsuite.Profiler(model) as profiler:
        loss = model(torch.randn(2, 4, requires_grad=True)).sum()
        loss.backward(retain_graph=True)
    loss.backward()
    assert not any(profiler._timing.tracker.spent_ns)


def test_pickles_copies_and_state_dicts_are_as_without_it():
    model = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 4))
    size, keys, x = len(pickle.dumps(model)), list(model.state_dict()), torch.randn(2, 4)
    with benchsuite.Profiler(model) as profiler:
        model(x)
        assert (len(pickle.dumps(model)), list(model.state_dict())) == (size, keys)
        twin = copy.deepcopy(model)
        nn.init.zeros_(twin[1].weight_ih_l0)
        assert not torch.equal(twin(x)[0], model(x)[0])
    assert indexed(profiler.profile)["1"]["calls"] == 2


@pytest.mark.usefixtures("fake_clock")
def test_two_profilers_may_end_in_any_order():
    models, before = [Sleeper(20), Sleeper(40)], torch_state()
    first, second = (benchsuite.Profiler(model).__enter__() for model in models)
    models[0](torch.ones(1))
    first.__exit__(None)
    models[1](torch.ones(1))
    second.__exit__(None)
    assert torch_state() == before
    assert slept(indexed(first.profile)[""]["forward_ms"], 20)
    assert slept(indexed(second.profile)[""]["forward_ms"], 40)


def test_lazy_modules_and_functional_transforms():
    model = nn.Sequential(nn.LazyLinear(3))
    assert profiled(model, eval_step(model, torch.randn(2, 4)))[""]["params"] == 15
    root = profiled(model, lambda: torch.func.grad(lambda x: model(x).sum())(torch.randn(2, 4)))[""]
    assert (root["forward_flops"], root["saved_bytes"]) == (48, None)


def test_the_random_state_moves_only_with_the_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    state = torch.get_rng_state()
    profiled(model, eval_step(model, x))
    assert torch.equal(torch.get_rng_state(), state)


def test_misuse_is_named():
    model = nn.Linear(4, 4)
    with pytest.raises(TypeError, match="lambda: model"):
        benchsuite.profile(model, torch.ones(4))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        benchsuite.profile(print, print)
    with pytest.raises(ValueError, match="at least 1"):
        benchsuite.profile(model, print, steps=0)
    with pytest.raises(RuntimeError, match="only one can"), torch.profiler.profile():
        benchsuite.profile(model, print)
    with benchsuite.Profiler(model) as profiler:
        with pytest.raises(RuntimeError, match="has ended"):
            _ = profiler.profile
        with pytest.raises(RuntimeError, match="already running"):
            profiler.__enter__()
    with pytest.raises(RuntimeError, match="inside"):
        profiler.step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layer", [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.GRU(16, 16)])
def test_autocast_reaches_inside_fused_and_composite_operators(layer, mode):
    model, x, seen = nn.Sequential(nn.Linear(16, 16), layer).eval(), torch.randn(2, 5, 16), []
    profiled(model, mode()(torch.autocast("cpu")(lambda: seen.append(model(x)))))
    for later in seen[1:]:
        torch.testing.assert_close(later, seen[0], rtol=0, atol=0)


class Tangled(nn.Sequential):
    """Several outputs, a view changed in place, and a child's parameter used by the parent."""

    def forward(self, x):
        left, right = x * 2, super().forward(x * 1) * 1
        view = right[:, :2]
        right.mul_(next(self.parameters(), x).sum())
        return left + view.sum() + right


@given(
    st.recursive(
        st.sampled_from(["linear", "shared", "norm", "in place"]),
        lambda inner: st.tuples(st.sampled_from([Residual, Twice, Tangled]), st.lists(inner, min_size=1, max_size=3)),
        max_leaves=8,
    )
)
def test_every_node_runs_in_its_maker_s_scope_although_few_have_hooks(recipe):
    model = build((Tangled, [recipe]), nn.Linear(4, 4))
    tracker, wrong = Tracker(Tree(model)), []

    def check(expected, *_):
        if tracker.scope[:2] != (expected, "backward"):
            wrong.append(expected)

    with tracker.attached():
        tracker.begin_step()
        loss = model(torch.randn(3, 4, requires_grad=True)).sum()
        tracker.switch(tracker.scope_id)
        nodes = [loss.grad_fn]
        for node in nodes:
            nodes += {following for following, _ in node.next_functions if following and following not in nodes}
            if not hasattr(node, "variable"):
                maker = tracker.node_scopes.scope_ids[tracker.node_scopes.range_of(node._sequence_nr())]
                node.register_hook(partial(check, tracker.scopes[maker].layer))
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(partial(check, tracker.tree.owners[id(parameter)]))
        loss.backward()
    assert wrong == []
