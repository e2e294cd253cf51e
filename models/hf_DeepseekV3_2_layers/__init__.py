"""DeepSeek-V3's architecture, as 2 of the 27 layers of Moonlight-16B (Liu et al., 2025): causal language modelling."""

from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from benchsuite.zoo.families.large import LargeLanguageModel


def config_with(layers: int) -> DeepseekV3Config:
    """One expert layer of DeepSeek-V3 itself has 11 billion parameters."""
    return DeepseekV3Config(
        vocab_size=163_840,
        hidden_size=2048,
        intermediate_size=11_264,
        moe_intermediate_size=1408,
        num_hidden_layers=layers,
        first_k_dense_replace=1,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        n_group=1,
        topk_group=1,
        max_position_embeddings=8192,
    )


class Model(LargeLanguageModel):
    architecture = DeepseekV3ForCausalLM
    config = config_with(2)
