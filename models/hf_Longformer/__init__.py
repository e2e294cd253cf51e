"""Longformer-base (Beltagy et al., 2020), with sliding-window attention: masked language modelling."""

from typing import Any

from torch import nn
from transformers import LongformerConfig, LongformerForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = LongformerForMaskedLM
    config = LongformerConfig(vocab_size=50_265, max_position_embeddings=4098, type_vocab_size=1, layer_norm_eps=1e-5)
    train_length, eval_length = 1024, 4096
    mask_token_id = 50_264

    def around(self, network: Any) -> nn.Module:
        for name, parameter in network.named_parameters():
            parameter.requires_grad_("_global" not in name)  # No token attends globally in this task.
        return super().around(network)
