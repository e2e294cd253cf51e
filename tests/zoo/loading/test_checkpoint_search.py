"""Finding a model's weights in a checkpoint."""

import copy
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_model
from torch import nn
from zoo.loading.saving import Net, assert_has, load, saved, under

from benchsuite.errors import UsageError, one_line

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


def optimizer_state():
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def inner(state, old, new):
    return {key.replace(old, new): value for key, value in state.items()}


LAYOUTS = {
    "Lightning": lambda state: {
        "epoch": 1,
        "state_dict": under("model.", state),
        "optimizer_states": [optimizer_state()],
    },
    "DeepSpeed": lambda state: {"module": state, "buffer_names": ["x"], "param_shapes": [{"a": torch.Size([1])}]},
    "a compiled part": lambda state: inner(state, "encoder.", "encoder._orig_mod."),
    "FSDP and activation checkpoints": lambda state: under(
        "_fsdp_wrapped_module.",
        inner(state, "encoder.0.", "encoder.0._fsdp_wrapped_module._checkpoint_wrapped_module."),
    ),
    "a wrapper with a layer's name": lambda state: under("encoder.", inner(state, "head.", "head.head.")),
    "AveragedModel": lambda state: {"n_averaged": torch.tensor(3), **under("module.", state)},
    "a tuple": lambda state: (7, state, optimizer_state()),
    "numbers as keys": lambda state: {0: {None: state}},
    "other values beside the tensors": lambda state: {**state, "epoch": 3, "optimizer": optimizer_state()},
    "a dict for each part": lambda state: {
        part: {key.partition(".")[2]: value for key, value in state.items() if key.startswith(part)}
        for part in ("encoder", "head")
    },
    "two equal copies": lambda state: {"best": state, "last": copy.deepcopy(state)},
    "a buffer that the model does not save": lambda state: {**state, "cache": torch.zeros(2)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_as_people_save_them(layout, tmp_path):
    state = Net().state_dict()
    model = load(saved(tmp_path, LAYOUTS[layout](state)))
    assert_has(model, state)
    assert model.warnings == []


NAMES = st.lists(st.text("abé_ 0", min_size=1, max_size=3).map("w".__add__), max_size=3)


@given(places=NAMES, prefix=NAMES, wrappers=st.dictionaries(st.sampled_from(["encoder", "encoder.2", "head"]), NAMES))
def test_any_names_may_wrap_the_weights(places, prefix, wrappers, tmp_path):
    content = state = Net().state_dict()
    for layer in sorted(wrappers, reverse=True):
        content = inner(content, f"{layer}.", ".".join([layer, *wrappers[layer], ""]))
    content = under(".".join([*prefix, ""]), content)
    for place in places:
        content = {place: content, "other": Net(width=5).state_dict()}
    assert_has(load(saved(tmp_path, content)), state)


def test_the_model_may_have_the_wrappers(tmp_path):
    def wrapped():
        net = Net()
        net.head = nn.Sequential(OrderedDict(inner=net.head))
        return nn.Sequential(OrderedDict(net=net))

    state = Net().state_dict()
    model = load(saved(tmp_path, {"run": under("module.", state)}), wrapped)
    assert_has(model, under("net.", inner(state, "head.", "head.inner.")))


@pytest.mark.parametrize(
    ("layout", "places"),
    [
        (lambda one, other: {"teacher": one, "student": other}, ("teacher", "student")),
        (lambda one, other: under("a.", one) | under("ema.module.", other), ("a", "ema")),
        (
            lambda one, other: {"state_dict": under("net.", one) | under("ema.", other)},
            ("state_dict.net", "state_dict.ema"),
        ),
        (lambda one, other: {0.99: one, 0.999: other}, ("0.99", "0.999")),
        (lambda one, other: {("a", 1): one, ("b", 1): other}, ("0", "1")),
        (lambda one, other: [one, other], ("0", "1")),
        (lambda one, other: {**one, "ema": other}, ("", "ema")),
    ],
)
def test_the_user_chooses_between_different_weights(layout, places, tmp_path):
    states = Net().state_dict(), Net().state_dict()
    path = saved(tmp_path, layout(*states), "12:30.ckpt")
    with pytest.raises(UsageError, match=f"2 different sets of weights.*{places[0]}.*--weights 12:30.ckpt:{places[1]}"):
        load(path)
    for place, state in zip(places, states, strict=True):
        model = load(f"{path}:{place}")
        assert_has(model, state)
        assert (model.weights.name, model.warnings) == (f"{path}:{place}", [])
    with pytest.raises(UsageError, match="no tensor under nobody"):
        load(f"{path}:nobody")


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model"])
def test_of_several_sets_the_one_at_a_usual_place_is_used_with_a_warning(key, tmp_path):
    state, ema = Net().state_dict(), Net().state_dict()
    path = saved(tmp_path, {"ema": ema, key: under("module.", state)})
    model = load(path)
    assert_has(model, state)
    assert f"This run used {key}. Choose one as in --weights last.ckpt:ema" in model.warnings[0]
    assert_has(load(f"{path}:ema"), ema)


def test_a_copy_elsewhere_does_not_hide_the_weights_at_the_usual_place(tmp_path):
    state = Net().state_dict()
    model = load(saved(tmp_path, {"ema": Net().state_dict(), "best": state, "model": state}))
    assert_has(model, state)
    assert "This run used best." in model.warnings[0]


def test_a_model_s_own_build_from_gets_the_reading_that_the_search_found(tmp_path):
    def build_from(self, state):
        module = self.build()
        module.load_state_dict(state)
        return module

    state = Net().state_dict()
    assert_has(load(saved(tmp_path, LAYOUTS["Lightning"](state)), build_from=build_from), state)


def test_a_model_s_rename_applies_at_any_place(tmp_path):
    state = Net().state_dict()
    path = saved(tmp_path, {"run": under("net.", inner(state, "head.", "fc."))})
    names = {key.replace("head.", "fc."): key for key in state}
    assert_has(load(path, rename=lambda _, key: names[key]), state)


@pytest.mark.parametrize("nest", [lambda state: state, lambda state: {"model": state, "epoch": 3}])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_model_s_rename_may_change_the_name_of_every_tensor(nest, prefix, tmp_path):
    state = Net().state_dict()
    names = {key.upper(): key for key in state}
    path = saved(tmp_path, nest({prefix + name: state[key] for name, key in names.items()}))
    assert_has(load(path, rename=lambda _, key: names[key]), state)


def test_weights_that_were_left_out_are_named(tmp_path):
    state = Net().state_dict()
    model = load(saved(tmp_path, under("backbone.", state) | {"probe.weight": torch.ones(1)}))
    assert_has(model, state)
    assert model.warnings == ["The weights are from backbone in the checkpoint. It also has probe.weight."]


def without(state, start):
    return {key: value for key, value in state.items() if not key.startswith(start)}


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (lambda state: without(state, "head.bias"), "1 missing, such as head.bias"),
        (lambda state: {"x": under("y.", without(state, "head"))}, "2 missing, such as head.bias"),
        (lambda state: state | {"extra.weight": torch.ones(1)}, "1 unknown, such as extra.weight"),
        (lambda state: inner(state, "head.", "fc."), "2 missing, such as head.bias; 2 unknown, such as fc.bias"),
        (lambda state: {"x": Net(5).state_dict()}, r"encoder.0.weight, which is \[5, 3\] in the file and \[4, 3\]"),
        (lambda state: inner(state, "head.", "head.base_layer.") | {"head.lora_A.weight": torch.ones(1)}, "missing"),
        (lambda state: {"a": without(state, "head"), "b": without(Net().state_dict(), "encoder")}, "2 missing"),
        (lambda state: {key + ".momentum_buffer": value for key, value in state.items()}, "missing"),
        (lambda state: {key: value.to("meta") for key, value in state.items()}, "meta device"),
    ],
)
def test_a_refusal_shows_the_keys_of_both_sides(layout, cause, tmp_path):
    with pytest.raises(UsageError, match=cause) as refused:
        load(saved(tmp_path, layout(Net().state_dict())))
    in_file, in_model = one_line(refused.value).split("The file has ")[1].split("The model has ")
    assert "encoder.0.weight" in in_file
    assert in_model.startswith("encoder.0.weight, encoder.0.bias")
    assert in_model.endswith(" more.")


def test_one_layer_of_a_larger_model_is_not_taken_for_a_small_model(tmp_path):
    larger = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    with pytest.raises(UsageError, match="2 unknown"):
        load(saved(tmp_path, larger.state_dict()), lambda: nn.Sequential(nn.Linear(2, 2)))


def tied():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    net[1].weight = net[0].weight
    return net


def test_tied_weights_need_one_name_and_one_value(tmp_path):
    net = tied()
    save_model(net, str(tmp_path / "model.safetensors"))
    assert_has(load(tmp_path, tied), net.state_dict())
    with pytest.raises(UsageError, match=r"0\.weight.*tie"):
        load(saved(tmp_path, net.state_dict() | {"1.weight": torch.ones(5, 3)}), tied)


def test_batch_norm_s_step_count_may_be_missing(tmp_path):
    state = without(Net().state_dict(), "encoder.1.num_batches_tracked")
    loaded = load(saved(tmp_path, {"x": state})).module.state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in state.items())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_floats_of_any_width_keep_their_values(dtype, tmp_path):
    state = {key: value.to(dtype) for key, value in Net().state_dict().items()}
    state["head.bias"] = torch.tensor([torch.nan, 1]).to(dtype)
    loaded = load(saved(tmp_path, {"x": state, "note": range(3)})).module.state_dict()
    expected = {key: value.to(loaded[key].dtype) for key, value in state.items()}
    torch.testing.assert_close(dict(loaded), expected, rtol=0, atol=0, equal_nan=True)


def narrowed(state, dtype):
    return state | {"head.weight": state["head.weight"].to(dtype)}


def dynamic():
    return torch.ao.quantization.quantize_dynamic(Net(), {nn.Linear})


@pytest.mark.parametrize(
    "layout",
    [
        lambda state: narrowed(state, torch.int8),
        lambda state: {"model": narrowed(state, torch.uint8) | {"head.weight.absmax": torch.ones(1)}},
        lambda state: narrowed(state, torch.float8_e4m3fn) | {"head.weight_scale_inv": torch.ones(1)},
        lambda state: {"model": narrowed(state, torch.float8_e4m3fn), "scales": {"head.weight": 0.5}},
        lambda state: dynamic().state_dict(),
        lambda state: {"x": dynamic().state_dict(), "note": range(3)},
    ],
)
def test_quantized_weights_are_refused(layout, tmp_path):
    with pytest.raises(UsageError, match="they are quantized"):
        load(saved(tmp_path, layout(Net().state_dict())))


def test_a_quantized_model_takes_its_own_weights(tmp_path):
    net, batch = dynamic().eval(), torch.randn(2, 3)
    assert torch.equal(load(saved(tmp_path, {"x": net.state_dict()}), dynamic).module(batch), net(batch))


class WithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_lazy_parameters_and_extra_state(tmp_path):
    state = nn.Linear(3, 2).state_dict()
    assert_has(load(saved(tmp_path, {"x": state}), lambda: nn.LazyLinear(2)), state)
    state |= {"_extra_state": {"steps": 4, "mean": torch.ones(1)}}
    assert_has(load(saved(tmp_path, {"x": state}), lambda: WithExtraState(3, 2)), state)


def test_cycles_and_endless_nesting(tmp_path):
    state = Net().state_dict()
    doubled = [torch.ones(1)]
    for _ in range(150):
        doubled = [doubled, doubled]
    content = {"net": state, "doubled": doubled}
    content["self"] = content
    assert_has(load(saved(tmp_path, content)), state)
    (tmp_path / "deep.pt").write_bytes(b"\x80\2" + b"]" * 100_000 + b"a" * 99_999 + b".")
    with pytest.raises(UsageError, match="no torch tensor in its first 100 levels"):
        load(tmp_path / "deep.pt")
