"""Whisper tiny (Radford et al., 2022): speech recognition, with the transcript given."""

from transformers import WhisperConfig

from benchsuite.zoo.families.whisper import Whisper


class Model(Whisper):
    config = WhisperConfig(decoder_start_token_id=50_258, bos_token_id=50_257, eos_token_id=50_257, pad_token_id=50_257)
