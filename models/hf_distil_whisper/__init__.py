"""Distil-Whisper medium.en (Gandhi et al., 2023): speech recognition, with the transcript given. Eval only."""

from transformers import WhisperConfig

from benchsuite.zoo.families.whisper import Whisper


class Model(Whisper):
    config = WhisperConfig(
        vocab_size=51_864,
        d_model=1024,
        encoder_layers=24,
        decoder_layers=2,
        encoder_attention_heads=16,
        decoder_attention_heads=16,
        encoder_ffn_dim=4096,
        decoder_ffn_dim=4096,
    )
