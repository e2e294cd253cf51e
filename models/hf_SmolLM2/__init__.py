"""SmolLM2-135M (Allal et al., 2025), a Llama-style decoder: causal language modelling."""

from transformers import LlamaConfig, LlamaForCausalLM

from benchsuite.zoo.transformers import CausalLanguageModel


class Model(CausalLanguageModel):
    architecture = LlamaForCausalLM
    config = LlamaConfig(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000.0},
        tie_word_embeddings=True,
    )
