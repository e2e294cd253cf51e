"""Compares the zoo's metadata with published values. test_contract.py compares the models with the metadata."""

import re
from importlib import import_module

import pytest
import torch
from commands import ROOT
from torchvision.models import get_model_weights, list_models, resnet18, resnet50

from benchsuite.zoo import registry

IN_TORCHVISION = {name: name for name in registry.names() if name in list_models()} | {
    "vision_fasterrcnn": "fasterrcnn_resnet50_fpn",
    "vision_maskrcnn": "maskrcnn_resnet50_fpn",
    "vision_retinanet": "retinanet_resnet50_fpn",
}
# In millions, to as many digits as are reported.
PUBLISHED = {
    "timm_efficientnet": "5.29", "timm_mixer": "59.88", "timm_nfnet": "71.49", "timm_regnet": "51.82",
    "timm_resnest": "10.61", "timm_vision_transformer": "22.05", "timm_vision_transformer_large": "1012.61",
    "timm_vovnet": "22.6",
    "hf_Bert_large": "335.174458", "hf_BigBird": "128", "hf_GPT2_large": "774.030080", "hf_Longformer": "148.711257",
    "hf_T5_base": "222.903552", "hf_T5_large": "737.668096", "hf_clip": "151.277313", "hf_trocr": "61.596672",
    "hf_distil_whisper": "394.375168", "hf_sam_encoder": "89.670912", "mamba2": "128.989632",
    "conv_tasnet": "4.984881", "emformer_rnnt": "76.7", "hdemucs": "83.6", "hubert": "95", "tacotron2": "28.2",
    "actor_critic": "1.687719", "dcgan": "6.342272", "diffusion_transformer": "33", "diffusion_unet": "35.746307",
    "graphsage": "0.218664", "nerf": "0.595844",
    "cyclegan": "28.285832", "pix2pix": "57.183", "dgcnn": "1.81", "gin": "1.885206", "schnet": "0.455809",
    "unet": "31.037698", "mobilenet_v2_qat": "3.504872", "hf_dinov3": "21.596544",
    "hf_ModernBERT": "149.655232", "hf_Qwen3_embedding": "595.776512", "hf_TimesFM": "498.828960",
    "hf_depth_anything": "24.785089", "hf_vjepa2": "325.971328",
    "stable_diffusion_text_encoder": "340.387840", "stable_diffusion_unet": "865.910724",
    "stable_diffusion_vae": "83.653863",
}  # fmt: skip
# The real number of layers, and the published millions of parameters with those.
AT_FULL_DEPTH = {
    "hf_Qwen3_5_4_layers": ((24,), 752),
    "hf_DeepseekV3_2_layers": ((27,), 15_960),
    "hf_gpt_oss_2_layers": ((24,), 20_915),
    "hf_Qwen3_VL_4_layers": ((28, 24), 2_128),
}
# Their sizes were chosen here, or their authors give no exact count.
UNPUBLISHED = {
    "conformer", "deep_autoencoder", "dlrm", "gat", "hf_Gemma4_5_layers", "hf_Mixtral_small", "hf_Reformer",
    "hf_decision_transformer", "hf_parakeet", "maml", "ngram_classifier", "shallow_water",
    "soft_actor_critic",
}  # fmt: skip
DERIVED = {"dp_sgd", "moco", "resnet50_int8", "word_lstm"}
TORCHBENCH = {
    "alexnet": (128, 128), "densenet121": (256, 64), "mnasnet1_0": (32, 32), "mobilenet_v2": (96, 16),
    "mobilenet_v3_large": (32, 32), "resnet18": (16, 8), "resnet50": (32, 32), "resnet152": (32, 32),
    "resnext50_32x4d": (8, 8), "shufflenet_v2_x1_0": (128, 64), "squeezenet1_1": (32, 16), "vgg16": (64, 4),
    "vision_maskrcnn": (1, 1), "timm_efficientnet": (32, 64), "timm_nfnet": (128, 128), "timm_regnet": (32, 32),
    "timm_resnest": (32, 32), "timm_vision_transformer": (32, 32), "timm_vovnet": (32, 32),
    "timm_vision_transformer_large": (32, 32), "hf_Albert": (8, 1), "hf_Bart": (4, 1), "hf_Bert": (4, 1),
    "hf_Bert_large": (4, 1), "hf_DistilBert": (8, 1), "hf_Roberta_base": (4, 1), "hf_BigBird": (2, 1),
    "hf_Longformer": (2, 1), "hf_Reformer": (8, 1), "hf_GPT2": (4, 1), "hf_GPT2_large": (4, 1), "hf_T5": (8, 1),
    "hf_T5_base": (8, 1), "hf_T5_large": (2, 1), "hf_T5_generate": (None, 1), "hf_Whisper": (8, 8),
    "hf_distil_whisper": (None, 1), "hf_clip": (32, 32),
}  # fmt: skip


@pytest.mark.parametrize("name", IN_TORCHVISION)
def test_torchvision_s_counts_and_default_weights(name):
    default = get_model_weights(IN_TORCHVISION[name]).DEFAULT
    assert registry.metadata_of(name).parameters == default.meta["num_params"]
    (file, *_) = registry.needs_of(name).weights.files
    if "huggingface" not in file.url:
        assert file.url == default.url
        assert file.size_bytes == pytest.approx(default.meta["_file_size"] * 2**20, rel=0.01)


@pytest.mark.parametrize(("name", "millions"), PUBLISHED.items())
def test_the_other_counts(name, millions):
    assert f"{registry.metadata_of(name).parameters / 1e6:.{len(millions.partition('.')[2])}f}" == millions


def count_of(build):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build().parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", AT_FULL_DEPTH)
def test_a_model_with_fewer_layers_has_the_real_shapes(name):
    (layers, published), module = AT_FULL_DEPTH[name], import_module(f"models.{name}")
    assert round(count_of(lambda: module.Model.architecture(module.config_with(*layers))) / 1e6) == published


@pytest.mark.slow
def test_counts_that_follow_from_published_ones():
    counts = {name: registry.metadata_of(name).parameters for name in DERIVED}
    assert counts["dp_sgd"] == count_of(lambda: resnet18(num_classes=10))
    assert counts["moco"] == 2 * count_of(lambda: resnet50(num_classes=128))
    # Each batch norm has become the bias of its convolution.
    channels = sum(each.num_features for each in resnet50().modules() if isinstance(each, torch.nn.BatchNorm2d))
    assert counts["resnet50_int8"] == count_of(resnet50) - channels
    # Published for the Penn Treebank's vocabulary.
    assert round(count_of(lambda: import_module("models.word_lstm").WordLSTM(10_000)), -6) == 20e6


def test_the_manual_lists_the_models_without_a_published_count():
    text = (ROOT / "docs" / "models.md").read_text().partition("Parameter counts are tested")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", text)) == UNPUBLISHED


def test_every_other_model_has_a_published_checkpoint():
    """test_pretrained.py loads it, which fails if any tensor is missing or has another shape."""
    rest = set(registry.names()) - {*IN_TORCHVISION, *PUBLISHED, *AT_FULL_DEPTH, *DERIVED, *UNPUBLISHED}
    assert [name for name in rest if not registry.needs_of(name).weights] == []


def test_torchbench_s_names_and_batch_sizes():
    sizes = {name: registry.metadata_of(name).batch_size["accelerator"] for name in TORCHBENCH}
    assert {name: (size.get("train"), size["eval"]) for name, size in sizes.items()} == TORCHBENCH


def test_large_is_what_needs_over_16_gib():
    zoo = {name: registry.metadata_of(name) for name in registry.names()}
    heavy = [name for name, about in zoo.items() if max(map(about.memory_need_gb, about.tests)) > 16]
    assert registry.suite("large") == heavy


def test_a_bare_install_is_at_most_10_gb_and_leaves_out_only_large(cli):
    usual = set(registry.names()) - set(registry.suite("large"))
    assets = {asset for name in usual for asset in registry.needs_of(name).assets}
    assert sum(asset.size_bytes for asset in assets) <= 10e9
    listed = cli("install", "--dry-run")
    assert [asset.name for asset in assets if asset.name not in listed] == []
