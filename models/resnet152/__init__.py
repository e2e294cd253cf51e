"""ResNet-152 (He et al., 2015): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "resnet152"
