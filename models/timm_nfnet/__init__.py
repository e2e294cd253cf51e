"""NFNet-F0 (Brock et al., 2021): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "dm_nfnet_f0"
