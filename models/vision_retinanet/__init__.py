"""RetinaNet with ResNet-50 and FPN (Lin et al., 2017): one-stage object detection."""

from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchsuite.zoo.families.detection import COCO_CLASSES, Detector, pyramid


class Model(Detector):
    def build(self) -> nn.Module:
        # With no threshold, the best 1,000 boxes of each level enter NMS, for any weights.
        backbone = pyramid(range(2, 5), LastLevelP6P7(256, 256))
        module: nn.Module = RetinaNet(backbone, COCO_CLASSES, score_thresh=0.0, **self.sizes())
        return module
