"""The family of torchvision's models."""

from torch import nn
from torchvision.models import get_model

from benchsuite.zoo.images import ImageClassifier


class Classifier(ImageClassifier):
    """Set `architecture` to a name in `torchvision.models`."""

    def build(self) -> nn.Module:
        module: nn.Module = get_model(self.architecture, weights=None)
        return module
