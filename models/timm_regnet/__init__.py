"""RegNetY-12GF (Radosavovic et al., 2020): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "regnety_120"
