"""EfficientNet-B0 (Tan and Le, 2019): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "efficientnet_b0.ra_in1k"
