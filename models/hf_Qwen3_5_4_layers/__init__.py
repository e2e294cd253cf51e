"""4 of the 24 layers of Qwen3.5-0.8B (Qwen Team, 2026), three with linear attention: causal language modelling."""

from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from benchsuite.zoo.transformers import CausalLanguageModel


def config_with(layers: int) -> Qwen3_5TextConfig:
    return Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    )


class Model(CausalLanguageModel):
    architecture = Qwen3_5ForCausalLM
    config = config_with(4)
