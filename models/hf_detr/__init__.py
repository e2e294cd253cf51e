"""DETR with ResNet-50 (Carion et al., 2020): object detection as set prediction."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import DetrConfig, DetrForObjectDetection

from benchsuite.zoo.families.detection import COCO_CLASSES, OBJECTS, scale_down_residuals, seeded_boxes
from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel


class Model(TransformersModel, ImageModel):
    architecture = DetrForObjectDetection
    config = DetrConfig(id2label={label: str(label) for label in range(COCO_CLASSES)})
    image_side = 800

    def build(self) -> nn.Module:
        return scale_down_residuals(super().build())

    def make_batch(self) -> tuple[Inputs, list[dict[str, Tensor]]]:
        labels = torch.randint(COCO_CLASSES, (self.batch_size, OBJECTS))
        objects = [{"class_labels": row, "boxes": box_convert(seeded_boxes(), "xyxy", "cxcywh")} for row in labels]
        return {"pixel_values": self.images()}, objects

    def loss(self, output: Any, target: list[dict[str, Tensor]]) -> Tensor:
        """The library's loss: classification, L1 and GIoU, after Hungarian matching on the CPU."""
        network: Any = self.module
        logits, boxes = output.logits.float(), output.pred_boxes.float()
        loss: Tensor = network.loss_function(logits, target, self.device, boxes, network.config)[0]
        return loss
