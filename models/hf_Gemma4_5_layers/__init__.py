"""5 of the 35 layers of Gemma 4 E2B (Google, 2026), with an embedding for each layer: causal language modelling."""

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
