"""ResNeSt-14d (Zhang et al., 2020): ImageNet classification."""

from benchsuite.zoo.timm import Classifier


class Model(Classifier):
    architecture = "resnest14d"
    least_train_batch_size = 2  # It has batch norm after global pooling.
