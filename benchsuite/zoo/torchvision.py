"""The family of torchvision's models."""

import re
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.models import get_model

from benchsuite.zoo.inputs.images import ImageClassifier


class Classifier(ImageClassifier):
    """Set `architecture` to a name in `torchvision.models`, and `arguments` if its builder needs any."""

    arguments: ClassVar[dict[str, Any]] = {}

    def build(self) -> nn.Module:
        module: nn.Module = get_model(self.architecture, weights=None, **self.arguments)
        return module

    def rename(self, key: str) -> str:
        """DenseNet's checkpoints use old module names, which contain a dot."""
        return re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2.", key)

    def loss(self, output: Tensor | tuple[Tensor, ...], target: Tensor) -> Tensor:
        """The Inception networks train auxiliary heads too."""
        if isinstance(output, Tensor):
            return super().loss(output, target)
        return torch.stack([self.loss(logits, target) for logits in output]).sum()
