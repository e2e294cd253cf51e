"""BART-base (Lewis et al., 2019): sequence-to-sequence language modelling."""

from transformers import BartConfig, BartForConditionalGeneration

from benchsuite.zoo.transformers import SequenceToSequenceModel


class Model(SequenceToSequenceModel):
    architecture = BartForConditionalGeneration
    config = BartConfig(
        d_model=768,
        encoder_layers=6,
        decoder_layers=6,
        encoder_attention_heads=12,
        decoder_attention_heads=12,
        encoder_ffn_dim=3072,
        decoder_ffn_dim=3072,
        attention_dropout=0.1,
        activation_dropout=0.1,
    )
    start_token_id = 2
