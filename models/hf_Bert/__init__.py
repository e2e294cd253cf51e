"""BERT-base (Devlin et al., 2018): masked language modelling."""

from transformers import BertForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = BertForMaskedLM
    mask_token_id = 103
