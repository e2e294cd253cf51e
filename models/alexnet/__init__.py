"""AlexNet (Krizhevsky, 2014): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "alexnet"
