"""RetinaNet with ResNet-50 and FPN (Lin et al., 2017): one-stage object detection."""

from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchsuite.zoo.families.detection import COCO_CLASSES, Detector, pyramid


class Model(Detector):
    def build(self) -> nn.Module:
        # With no threshold, each level's best 1,000 boxes enter the suppression, whatever the weights.
        backbone = pyramid(range(2, 5), LastLevelP6P7(256, 256))
        module: nn.Module = RetinaNet(backbone, COCO_CLASSES, score_thresh=0.0, **self.sizes())
        return module
