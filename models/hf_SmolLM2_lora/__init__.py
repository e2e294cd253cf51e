"""SmolLM2-135M fine-tuned with LoRA (Hu et al., 2021) of rank 8, on attention's queries and values."""

from typing import Any

from torch import Tensor, nn
from transformers import LlamaForCausalLM

from benchsuite.zoo.registry import load_model_by_name
from benchsuite.zoo.transformers import CausalLanguageModel

SmolLM2: Any = load_model_by_name("hf_SmolLM2")
RANK, SCALE = 8, 2.0


class LoRA(nn.Module):
    """The paper starts `up` at zero. Here it is small, so that `down` has a gradient from the first step."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, RANK, False), nn.Linear(RANK, base.out_features, False)
        nn.init.normal_(self.up.weight, std=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x) + SCALE * self.up(self.down(x))
        return output


class Model(CausalLanguageModel):
    architecture = LlamaForCausalLM
    config = SmolLM2.config

    def around(self, network: Any) -> nn.Module:
        network.requires_grad_(False)
        for attention in (layer.self_attn for layer in network.model.layers):
            attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
        return super().around(network)
