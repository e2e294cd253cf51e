"""ConvNeXt-T (Liu et al., 2022): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "convnext_tiny"
