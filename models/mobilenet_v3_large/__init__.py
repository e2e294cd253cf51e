"""MobileNetV3-Large (Howard et al., 2019): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "mobilenet_v3_large"
