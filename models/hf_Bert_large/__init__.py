"""BERT-large (Devlin et al., 2018): masked language modelling."""

from transformers import BertConfig, BertForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = BertForMaskedLM
    config = BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    mask_token_id = 103
