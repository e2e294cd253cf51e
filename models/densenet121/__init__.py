"""DenseNet-121 (Huang et al., 2016): ImageNet classification."""

import re

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "densenet121"

    def rename(self, key: str) -> str:
        """The published checkpoint dates from when a module's name could hold a dot."""
        return re.sub(r"(norm|conv)\.([12])\.", r"\1\2.", key)
