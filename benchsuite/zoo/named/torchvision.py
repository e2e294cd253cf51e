"""torchvision:NAME, for its image classifiers."""

import torchvision
from torchvision.models import get_model_weights, list_models

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.model import Model
from benchsuite.zoo.torchvision import Classifier


def model_class(name: str) -> type[Model]:
    classifiers = list_models(torchvision.models)
    if name not in classifiers:
        hint = " For its other kinds of model, write FILE.py:FUNCTION." if name in list_models() else ""
        raise UsageError(f"torchvision has no image classifier {name!r}.{hint or did_you_mean(name, classifiers)}")
    side = get_model_weights(name).DEFAULT.transforms().crop_size[0]
    # torchvision sets these arguments when it loads the pretrained weights.
    arguments: dict[str, object] = {"image_size": side} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        arguments = {"init_weights": False, "transform_input": True}
    return type("Model", (Classifier,), {"architecture": name, "image_side": side, "arguments": arguments})


def look_up(name: str) -> Needs:
    model_class(name)
    weights = get_model_weights(name).DEFAULT
    return Needs(published(weights.url, round(weights.meta["_file_size"] * 2**20)), IMAGENETTE)
