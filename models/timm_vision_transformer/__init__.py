"""ViT-S/16 (Dosovitskiy et al., 2020): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "vit_small_patch16_224.augreg_in21k_ft_in1k"
