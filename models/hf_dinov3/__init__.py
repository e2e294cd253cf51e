"""DINOv3 ViT-S/16 (Siméoni et al., 2025), with rotary positions and registers: self-supervised image features."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, normalize
from transformers import DINOv3ViTConfig, DINOv3ViTModel

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel

WIDTH, PATCH, REGISTERS, MASKED_SHARE = 384, 16, 4, 0.3


def similarities(patches: Tensor) -> Tensor:
    unit = normalize(patches.float(), dim=-1)
    return unit @ unit.mT


class Model(TransformersModel, ImageModel):
    architecture = DINOv3ViTModel
    config = DINOv3ViTConfig(num_register_tokens=REGISTERS)
    image_side = 256

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """It trains on the paper's Gram loss: the similarities between patches should be a random teacher's."""
        shape = self.batch_size, (self.image_side // PATCH) ** 2
        masked = torch.rand(shape) < MASKED_SHARE if self.test == "train" else None
        return {"pixel_values": self.images(), "bool_masked_pos": masked}, similarities(torch.randn(*shape, WIDTH))

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return mse_loss(similarities(output.last_hidden_state[:, 1 + REGISTERS :]), target)
