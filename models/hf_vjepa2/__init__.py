"""V-JEPA 2 ViT-L (Assran et al., 2025): video features, learnt by predicting those of hidden patches."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import l1_loss
from transformers import VJEPA2Model

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel


class Model(TransformersModel):
    """In eval only the encoder runs."""

    architecture = VJEPA2Model
    unit = "clips"
    frames, image_side = 4, 256

    def make_batch(self) -> tuple[Inputs, None]:
        clips = torch.randn(self.batch_size, self.frames, 3, self.image_side, self.image_side)
        if self.test == "eval":
            return {"pixel_values_videos": clips, "skip_predictor": True}, None
        config = self._config()
        patches = self.frames // config.tubelet_size * (self.image_side // config.patch_size) ** 2
        seen, hidden = torch.rand(self.batch_size, patches).argsort(dim=1).chunk(2, dim=1)
        return {"pixel_values_videos": clips, "context_mask": [seen], "target_mask": [hidden]}, None

    def loss(self, output: Any, target: None) -> Tensor:
        predicted = output.predictor_output
        return l1_loss(predicted.last_hidden_state.float(), predicted.target_hidden_state.detach().float())
