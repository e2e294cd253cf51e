"""A small mixture of experts after Mixtral (Jiang et al., 2024): causal language modelling."""

from typing import Any

from torch import Tensor
from transformers import MixtralConfig, MixtralForCausalLM

from benchsuite.zoo.transformers import CausalLanguageModel

BALANCE_WEIGHT = 0.02


class Model(CausalLanguageModel):
    """Each token goes to two of eight experts, so the arithmetic is the same however they are routed."""

    architecture = MixtralForCausalLM
    config = MixtralConfig(
        hidden_size=512, intermediate_size=1792, num_hidden_layers=4, num_attention_heads=8, num_key_value_heads=2
    )

    def _config(self) -> Any:
        config = super()._config()
        config.output_router_logits = self.test == "train"
        return config

    def loss(self, output: Any, target: Tensor) -> Tensor:
        imbalance: Tensor = output.aux_loss
        return super().loss(output, target) + BALANCE_WEIGHT * imbalance
