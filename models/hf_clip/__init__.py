"""CLIP ViT-B/32 (Radford et al., 2021): matching images with captions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import CLIPModel

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel


class Model(TransformersModel, ImageModel):
    architecture = CLIPModel
    unit = "pairs"
    least_train_batch_size = 2  # The other pairs are the negatives.
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        text = self._config().text_config
        captions = torch.randint(text.bos_token_id, (self.batch_size, text.max_position_embeddings))
        captions[:, -1] = text.eos_token_id
        return {"input_ids": captions, "pixel_values": self.images()}, torch.arange(self.batch_size)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return (cross_entropy(output.logits_per_image, target) + cross_entropy(output.logits_per_text, target)) / 2
