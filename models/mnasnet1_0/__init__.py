"""MnasNet 1.0 (Tan et al., 2018): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "mnasnet1_0"
