"""Checkpoints whose keys timm, transformers or torchvision convert."""

import argparse
import re

import pytest
import timm
import torch
import transformers as hf
from torchvision.models.detection.rpn import RPNHead
from zoo.loading.saving import assert_has, load, saved, under

from benchsuite.errors import UsageError
from benchsuite.zoo.assets import hub
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.timm import Classifier
from benchsuite.zoo.transformers import TransformersModel

pytestmark = pytest.mark.slow

SWIN = "swin_tiny_patch4_window7_224"
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}


def load_timm(path, architecture):
    return load(path, None, Classifier, architecture=architecture)


def pretrained(architecture, state, folder, monkeypatch):
    """The model, with `state` as its installed weights."""
    monkeypatch.setenv("BENCHSUITE_HOME", str(folder))
    asset = hub("us/net", "0" * 40, {"pytorch_model.bin": ("0", 1)})
    asset.folder.mkdir(parents=True)
    torch.save(state, asset.path)
    return load("pretrained", None, Classifier, architecture=architecture, needs=Needs(asset))


def test_timm_s_filter_converts_the_published_swin(tmp_path, monkeypatch):
    state = timm.create_model(SWIN).state_dict()

    def published(key):
        key = re.sub(r"layers\.(\d)\.downsample", lambda found: f"layers.{int(found[1]) - 1}.downsample", key)
        return key.replace("head.fc.", "head.")

    old = {published(key): value for key, value in state.items()}
    old["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
    old["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(49, 49, dtype=torch.int64)
    model = pretrained(SWIN, old, tmp_path, monkeypatch)
    assert_has(model, state)
    assert (model.weights.kind, model.warnings) == ("pretrained", [])
    model = load_timm(saved(tmp_path, {"run": under("net.", old), "args": argparse.Namespace()}), SWIN)
    assert_has(model, state)
    assert "timm converted the weights" in model.warnings[0]


def test_what_timm_would_leave_random_is_refused_or_named(tmp_path, monkeypatch):
    name = "dla46_c"  # timm loads this architecture with strict=False.
    state = timm.create_model(name).state_dict()
    assert_has(load_timm(saved(tmp_path, state), name), state)
    for key in ("fc.weight", "fc.bias"):
        with pytest.raises(UsageError, match="quantized"):
            load_timm(saved(tmp_path, state | {key: state[key].to(torch.int8), "scale": torch.ones(1)}), name)
    del state["fc.bias"]
    with pytest.raises(UsageError, match=r"1 missing, such as fc\.bias"):
        load_timm(saved(tmp_path, state), name)
    assert pretrained(name, state, tmp_path, monkeypatch).warnings == [
        "timm's pretrained weights have no values for fc.bias."
    ]


def test_torchvision_converts_the_keys_of_its_old_modules(tmp_path):
    def make():
        return torch.nn.Sequential(RPNHead(4, 3), torch.nn.Linear(1, 1))

    state = make().state_dict()
    old = {key.replace("conv.0.0.", "conv."): value for key, value in state.items()}
    for content in (old, {"run": under("net.", old)}):
        assert_has(load(saved(tmp_path, content), make), state)


def bert(**settings):
    network = hf.BertForMaskedLM(hf.BertConfig(**TINY | settings))
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    return network


def load_bert(path):
    return load(path, None, TransformersModel, architecture=hf.BertForMaskedLM, config=hf.BertConfig(**TINY))


def with_old_names(state):
    return {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[key] for key in state}


@pytest.mark.parametrize(
    "layout",
    [
        lambda state: {"state_dict": under("model.", state), "args": argparse.Namespace()},
        lambda state: {"module": {key.replace("bert.", "bert._orig_mod."): value for key, value in state.items()}},
        lambda state: {"state_dict": under("model.", with_old_names(state))},
    ],
)
def test_transformers_models_are_searched_too(layout, tmp_path):
    state = bert().state_dict()
    assert_has(load_bert(saved(tmp_path, layout(state))), state)


def test_a_folder_from_save_pretrained(tmp_path):
    network = bert()
    network.save_pretrained(tmp_path, max_shard_size="1kB")
    assert_has(load_bert(tmp_path), network.state_dict())


def test_converted_copies_are_ambiguous_too(tmp_path):
    state = bert().state_dict()
    path = saved(tmp_path, {"student": bert().state_dict(), "teacher": with_old_names(state)})
    with pytest.raises(UsageError, match="student, teacher"):
        load_bert(path)
    assert_has(load_bert(f"{path}:teacher"), state)


def test_layers_that_transformers_ignores_are_named(tmp_path):
    (warning,) = load_bert(saved(tmp_path, bert(num_hidden_layers=2).state_dict())).warnings
    assert "does not use these weights of the checkpoint: bert.encoder.layer.1." in warning


DENSE = "bert.encoder.layer.0.output.dense.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({DENSE: torch.ones(8, 8, dtype=torch.int8), f"{DENSE}_scale": torch.ones(1)}, "quantized"),
        ({DENSE: torch.ones(8, 8).to(torch.float8_e4m3fn), f"{DENSE}_scale_inv": torch.ones(1)}, "quantized"),
        ({DENSE: torch.ones(8, 9)}, r"size mismatch.*\[8, 9\] in the file"),
        ({DENSE: torch.ones(8, 8, device="meta")}, "meta device"),
    ],
)
@pytest.mark.parametrize("nest", [lambda state: state, lambda state: {"model": state}])
def test_what_transformers_would_misread_is_refused(change, cause, nest, tmp_path):
    with pytest.raises(UsageError, match=cause):
        load_bert(saved(tmp_path, nest(bert().state_dict() | change)))
