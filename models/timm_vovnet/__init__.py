"""VoVNet-39 (Lee et al., 2019): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "vovnet39a"
