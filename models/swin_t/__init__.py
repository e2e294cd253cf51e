"""Swin-T (Liu et al., 2021): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "swin_t"
