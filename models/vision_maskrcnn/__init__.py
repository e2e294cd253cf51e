"""Mask R-CNN with ResNet-50 and FPN (He et al., 2017): instance segmentation."""

import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN

from benchsuite.zoo.families.detection import TwoStageDetector


class Model(TwoStageDetector):
    def build(self) -> nn.Module:
        return self.assemble(MaskRCNN)

    def objects(self) -> dict[str, Tensor]:
        """Each mask is the ellipse that fills its box."""
        objects = super().objects()
        left, top, right, bottom = objects["boxes"].T[..., None, None]
        pixels = torch.arange(self.image_side)
        across = (2 * pixels - left - right) / (right - left)
        down = (2 * pixels[:, None] - top - bottom) / (bottom - top)
        return objects | {"masks": (across.square() + down.square() < 1).to(torch.uint8)}
