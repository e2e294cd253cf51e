"""ShuffleNet V2 1.0× (Ma et al., 2018): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "shufflenet_v2_x1_0"
