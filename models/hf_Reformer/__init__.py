"""Reformer (Kitaev et al., 2020), with hashed attention and reversible layers: masked language modelling."""

from typing import Any

from torch import nn
from transformers import ReformerConfig, ReformerForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = ReformerForMaskedLM
    config = ReformerConfig(num_buckets=128)
    train_length = eval_length = 4096
    mask_token_id = 1

    def around(self, network: Any) -> nn.Module:
        network.lm_head.bias.requires_grad_(False)  # The library never uses it.
        return super().around(network)
