"""SqueezeNet 1.1 (Iandola et al., 2016): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "squeezenet1_1"
