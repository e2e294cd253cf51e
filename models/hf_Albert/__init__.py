"""ALBERT-base v2 (Lan et al., 2019): masked language modelling."""

from transformers import AlbertConfig, AlbertForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = AlbertForMaskedLM
    config = AlbertConfig(hidden_size=768, num_attention_heads=12, intermediate_size=3072)
    mask_token_id = 4
