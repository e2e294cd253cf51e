"""The family of timm's models."""

from typing import Any

import timm
import torch
from torch import nn

from benchsuite.zoo.inputs.images import ImageClassifier

LEARNING_RATE = 1e-5


def _with_nonzero_weights(module: nn.Module) -> nn.Module:
    """timm initialises some gains and heads to zero. That would make the gradients of earlier layers zero."""
    for name, parameter in module.named_parameters():
        if name.endswith(("weight", "gain")) and not parameter.any():
            nn.init.normal_(parameter, mean=0.1 if parameter.dim() < 2 else 0.0, std=0.02)
    return module


class Classifier(ImageClassifier):
    """Set `architecture` to a timm name. Its tag, if any, selects the image size and normalisation."""

    def build(self) -> nn.Module:
        module: Any = timm.create_model(self.architecture, pretrained=False)
        settings = module.pretrained_cfg
        self.image_side, self.mean, self.std = settings["input_size"][-1], settings["mean"], settings["std"]
        # A backbone that was published without a head returns its features.
        self.classes = module.num_classes or getattr(module, "head_hidden_size", module.num_features)
        assert isinstance(module, nn.Module)
        return _with_nonzero_weights(module)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.module.parameters(), lr=LEARNING_RATE, momentum=0.9)
