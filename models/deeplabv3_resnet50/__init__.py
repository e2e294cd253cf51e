"""DeepLabV3 with ResNet-50 (Chen et al., 2017): semantic segmentation."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.models.segmentation import deeplabv3_resnet50

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

CLASSES = 21


class Model(ImageModel):
    image_side = 320
    least_train_batch_size = 2  # It has batch norm after global pooling.

    def build(self) -> nn.Module:
        module: nn.Module = deeplabv3_resnet50(weights_backbone=None, num_classes=CLASSES, aux_loss=True)
        return module

    def make_batch(self) -> tuple[Inputs, Tensor]:
        labels = torch.randint(CLASSES, (self.batch_size, self.image_side, self.image_side))
        return (self.images(),), labels

    def loss(self, output: dict[str, Tensor], target: Tensor) -> Tensor:
        return cross_entropy(output["out"], target) + 0.5 * cross_entropy(output["aux"], target)
