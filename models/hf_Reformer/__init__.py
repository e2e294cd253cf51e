"""Reformer (Kitaev et al., 2020), with hashed attention and reversible layers: masked language modelling."""

from transformers import ReformerConfig, ReformerForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = ReformerForMaskedLM
    config = ReformerConfig(num_buckets=128)
    train_length = eval_length = 4096
    mask_token_id = 1
