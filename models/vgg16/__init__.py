"""VGG-16 (Simonyan and Zisserman, 2014): ImageNet classification."""

from benchsuite.zoo.torchvision import Classifier


class Model(Classifier):
    architecture = "vgg16"
