"""MobileNetV2 (Sandler et al., 2018): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "mobilenet_v2"
