"""What the Whisper models have in common."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from benchsuite.zoo.inputs.audio import AudioModel
from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel, shifted

# A typical amplitude of speech. Whisper's features depend on the amplitude, unlike those of other models.
LEVEL = 0.05


class Whisper(TransformersModel, AudioModel):
    """Takes 30 seconds of audio, and predicts each next token of a random transcript."""

    architecture = WhisperForConditionalGeneration
    seconds = 30
    transcript_length: ClassVar[int] = 128

    def mels(self) -> Tensor:
        recordings = list((LEVEL * self.waveforms()).numpy())
        extractor = WhisperFeatureExtractor(feature_size=self._config().num_mel_bins)
        features = extractor(recordings, sampling_rate=self.sample_rate, return_tensors="pt")
        mels: Tensor = features.input_features
        return mels

    def make_batch(self) -> tuple[Inputs, Any]:
        config = self._config()
        target = torch.randint(config.eos_token_id, (self.batch_size, self.transcript_length))
        read = shifted(target, config.decoder_start_token_id)
        return {"input_features": self.mels(), "decoder_input_ids": read}, target

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return TextModel.token_loss(output.logits, target)
