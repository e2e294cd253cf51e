"""ViT-g/14 (Zhai et al., 2021): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "vit_giant_patch14_224"
