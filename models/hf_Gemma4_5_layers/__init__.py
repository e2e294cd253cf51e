"""5 of the 35 layers of Gemma 4 E2B (Google, 2026), with an embedding for each layer: causal language modelling."""

from torch import nn
from transformers import Gemma4ForCausalLM, Gemma4TextConfig

from benchsuite.zoo.families.large import LargeLanguageModel


class Model(LargeLanguageModel):
    architecture = Gemma4ForCausalLM
    config = Gemma4TextConfig(
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=5,
        num_key_value_heads=1,
        layer_types=["sliding_attention"] * 4 + ["full_attention"],
        final_logit_softcapping=30.0,
    )

    def build(self) -> nn.Module:
        """Gemma 4 leaves the scale of attention to the weights of its norms, which start at 1.

        The scores would then be so large that rounding changes which token gets the attention.
        """
        module = super().build()
        for name, parameter in module.named_parameters():
            if name.endswith("k_norm.weight"):
                nn.init.constant_(parameter, len(parameter) ** -0.5)
        return module
