"""XLM-RoBERTa-base (Conneau et al., 2019): masked language modelling."""

from transformers import XLMRobertaConfig, XLMRobertaForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = XLMRobertaForMaskedLM
    config = XLMRobertaConfig(vocab_size=250_002, max_position_embeddings=514, type_vocab_size=1, layer_norm_eps=1e-5)
    mask_token_id = 250_001
