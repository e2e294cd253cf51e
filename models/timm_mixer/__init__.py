"""MLP-Mixer B/16 (Tolstikhin et al., 2021): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "mixer_b16_224"
