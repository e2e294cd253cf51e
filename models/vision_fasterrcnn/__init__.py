"""Faster R-CNN with ResNet-50 and FPN (Ren et al., 2015): object detection."""

from torch import nn
from torchvision.models.detection import FasterRCNN

from benchsuite.zoo.families.detection import TwoStageDetector


class Model(TwoStageDetector):
    def build(self) -> nn.Module:
        return self.assemble(FasterRCNN)
