"""DistilBERT (Sanh et al., 2019): masked language modelling."""

from transformers import DistilBertForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = DistilBertForMaskedLM
    mask_token_id = 103
