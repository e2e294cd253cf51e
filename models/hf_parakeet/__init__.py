"""Parakeet CTC 0.6B (Rekesh et al., 2023), a FastConformer encoder: speech recognition."""

from typing import Any

import torch
from torch import Tensor
from torchaudio.transforms import MelSpectrogram
from transformers import ParakeetCTCConfig, ParakeetEncoderConfig, ParakeetForCTC

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.torchaudio import SAMPLE_RATE, SpeechRecognizer
from benchsuite.zoo.transformers import TransformersModel

# Its tokens are parts of words, and it has only 12.5 frames in a second.
TOKENS_PER_SECOND = 4


class Model(TransformersModel, SpeechRecognizer):
    architecture = ParakeetForCTC
    config = ParakeetCTCConfig(encoder_config=ParakeetEncoderConfig(layerdrop=0.0))
    characters = 1025

    def features(self, waveforms: Tensor) -> Inputs:
        mels = MelSpectrogram(SAMPLE_RATE, 512, 400, 160, n_mels=80)(waveforms).add(1e-6).log().mT
        return {"input_features": ((mels - mels.mean()) / mels.std()).contiguous()}

    def make_batch(self) -> tuple[Inputs, Any]:
        target = torch.randint(1, self.characters, (self.batch_size, self.seconds * TOKENS_PER_SECOND))
        return self.features(self.waveforms()), target
