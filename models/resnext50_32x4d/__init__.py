"""ResNeXt-50 32×4d (Xie et al., 2016): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "resnext50_32x4d"
