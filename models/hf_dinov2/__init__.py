"""DINOv2 ViT-S/14 (Oquab et al., 2023): self-supervised image features."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import Dinov2Config, Dinov2Model

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel

WIDTH, PATCH = 384, 14
MASKED_SHARE = 0.3


class Model(TransformersModel, ImageModel):
    architecture = Dinov2Model
    config = Dinov2Config(hidden_size=WIDTH, num_attention_heads=6, image_size=518, patch_size=PATCH)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """The student sees masked patches in training, and learns a random teacher distribution for each token."""
        patches = (self.image_side // PATCH) ** 2
        teacher = torch.randn(self.batch_size * (1 + patches), WIDTH).softmax(dim=-1)
        masked = torch.rand(self.batch_size, patches) < MASKED_SHARE
        return {"pixel_values": self.images(), "bool_masked_pos": masked if self.test == "train" else None}, teacher

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return cross_entropy(output.last_hidden_state.flatten(0, 1).float(), target)
