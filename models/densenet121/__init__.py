"""DenseNet-121 (Huang et al., 2016): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "densenet121"
