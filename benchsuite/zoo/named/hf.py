"""Builds hf:REPO from the classes in transformers. It never runs code from the repository."""

import json
from inspect import signature
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from benchsuite.errors import BenchsuiteError
from benchsuite.zoo.datasets import IMAGENETTE, LIBRISPEECH, WIKITEXT_2
from benchsuite.zoo.families.whisper import Whisper
from benchsuite.zoo.inputs.audio import AudioModel
from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.loading import pins
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.model import Inputs, Model
from benchsuite.zoo.transformers import (
    CausalLanguageModel,
    LanguageModel,
    MaskedLanguageModel,
    SequenceToSequenceModel,
    TransformersModel,
)
from benchsuite.zoo.user import mean_square

MAX_TOKENS = 512
# A `*_implementation` key can name a repository of kernels, which transformers would download and run.
_IGNORED_KEYS = ("auto_map", "custom_pipelines", "_implementation", "_internal", "dtype", "use_pretrained_backbone")


class _Unlabelled(TransformersModel):
    """For a head whose task is not known here."""

    def loss(self, output: Any, target: Any) -> Tensor:
        return mean_square(output, self.name)


class _TextEncoder(_Unlabelled, LanguageModel):
    def make_batch(self) -> tuple[Inputs, None]:
        return {"input_ids": self._rows(self.length)}, None


class _ImageEncoder(_Unlabelled, ImageModel):
    def make_batch(self) -> tuple[Inputs, None]:
        return {"pixel_values": self.images()}, None


class _AudioEncoder(_Unlabelled, AudioModel):
    def make_batch(self) -> tuple[Inputs, None]:
        return {"input_values": self.waveforms()}, None


_BY_HEAD = (
    (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, SequenceToSequenceModel),
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, CausalLanguageModel),
    (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, MaskedLanguageModel),
)
_BY_INPUT = {"input_ids": _TextEncoder, "pixel_values": _ImageEncoder, "input_values": _AudioEncoder}


def _sanitized(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _sanitized(value) for key, value in settings.items() if not key.endswith(_IGNORED_KEYS)}


def _without_layer_drop(config: PreTrainedConfig) -> None:
    """LayerDrop skips layers at random, so the work would change from step to step."""
    for name, value in vars(config).items():
        if name.endswith("layerdrop"):
            setattr(config, name, 0.0)
        elif isinstance(value, PreTrainedConfig):
            _without_layer_drop(value)


def _architecture(repo: str, settings: dict[str, Any]) -> Any:
    if "quantization_config" in settings:
        raise BenchsuiteError(f"{repo} is quantized, which is not supported.")
    if not settings.get("architectures"):
        raise BenchsuiteError(f"The config.json of {repo} names no architecture of transformers.")
    name = settings["architectures"][0]
    found: Any = getattr(transformers, name, None)
    is_model = isinstance(found, type) and issubclass(found, PreTrainedModel)
    # A repository's own class may be a different model with the same name as a class in transformers.
    if not is_model or ("auto_map" in settings and found.config_class.model_type != settings.get("model_type")):
        raise BenchsuiteError(
            f"{repo} needs a class {name} that is not in transformers {transformers.__version__},"
            " and benchsuite never runs a repository's own code."
        )
    return found


def _class_from(repo: str, settings: dict[str, Any]) -> type[Model]:
    architecture = _architecture(repo, settings)
    config = architecture.config_class.from_dict(_sanitized(settings))
    _without_layer_drop(config)
    family: Any = next((family for names, family in _BY_HEAD if architecture.__name__ in names.values()), None)
    if architecture is Whisper.architecture:
        family = Whisper
    family = family or _BY_INPUT.get(architecture.main_input_name)
    two_towers = family is _TextEncoder and "pixel_values" in signature(architecture.forward).parameters
    if family is None or two_towers or (issubclass(family, TextModel) and not hasattr(config, "vocab_size")):
        raise BenchsuiteError(f"No inputs are known for {repo}, a {architecture.__name__}. Write FILE.py:FUNCTION.")
    positions = getattr(config, "max_position_embeddings", None) or 0
    side = getattr(config, "image_size", None)
    attributes = {
        "architecture": architecture,
        "config": config,
        **dict.fromkeys(["train_length", "eval_length"], positions if 0 < positions < MAX_TOKENS else MAX_TOKENS),
        "mask_token_id": getattr(config, "mask_token_id", None) or 0,
        "start_token_id": getattr(config, "decoder_start_token_id", None) or 0,
        "image_side": side if isinstance(side, int) else ImageModel.image_side,
    }
    return type("Model", (family,), attributes)


def model_class(repo: str, config: Path | None = None) -> type[Model]:
    path = config or pins.require_config(f"hf:{repo}")
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise BenchsuiteError(f"{path} is not JSON: {error}") from None
    return _class_from(repo, settings if isinstance(settings, dict) else {})


def look_up(repo: str) -> Needs:
    """Refuses a model that cannot be built, before its weights are downloaded."""
    from benchsuite.zoo.named.hub import Repository  # A worker may not have huggingface_hub.

    repository = Repository(repo)
    config = repository.file("config.json")
    if config is None:
        raise repository.lacks("a config.json")
    model = _class_from(repo, repository.read_json("config.json"))
    if issubclass(model, TextModel):
        tokenizer = repository.file("tokenizer.json")
        return Needs(repository.weights(config, tokenizer), WIKITEXT_2 if tokenizer else None)
    return Needs(repository.weights(config), IMAGENETTE if issubclass(model, ImageModel) else LIBRISPEECH)
