"""ModernBERT-base (Warner et al., 2024), with local and global attention: masked language modelling."""

from transformers import ModernBertForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = ModernBertForMaskedLM
    mask_token_id = 50_284
    train_length = eval_length = 1024
