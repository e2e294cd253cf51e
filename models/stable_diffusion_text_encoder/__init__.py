"""Stable Diffusion 2's text encoder (Rombach et al., 2021). Eval only."""

import torch
from transformers import CLIPTextConfig, CLIPTextModel

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel


class Model(TransformersModel):
    architecture = CLIPTextModel
    config = CLIPTextConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=23, num_attention_heads=16, hidden_act="gelu"
    )
    unit = "prompts"

    def make_batch(self) -> tuple[Inputs, None]:
        config = self._config()
        tokens = torch.randint(config.bos_token_id, (self.batch_size, config.max_position_embeddings))
        tokens[:, -1] = config.eos_token_id
        return {"input_ids": tokens}, None
