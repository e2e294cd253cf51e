"""The family of torchaudio's speech recognisers."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import ctc_loss

from benchsuite.zoo.inputs.audio import SAMPLE_RATE, AudioModel
from benchsuite.zoo.model import Inputs

__all__ = ["SAMPLE_RATE", "SpeechRecognizer"]

CHARACTERS_PER_SECOND = 12


class SpeechRecognizer(AudioModel):
    """Its first output is batch × frames × `characters` logits, trained with CTC. Character 0 is the blank."""

    characters: ClassVar[int] = 32

    def features(self, waveforms: Tensor) -> Inputs:
        """The module's inputs, from waveforms of zero mean and unit variance."""
        return (waveforms,)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """The targets are random characters. Their number sets the cost of CTC, so it must not depend on the data."""
        target = torch.randint(1, self.characters, (self.batch_size, self.seconds * CHARACTERS_PER_SECOND))
        return self.features(self.waveforms()), target

    def loss(self, output: Any, target: Tensor) -> Tensor:
        log_probabilities = output[0].float().log_softmax(dim=-1).transpose(0, 1)
        frames, batch, _ = log_probabilities.shape
        return ctc_loss(log_probabilities, target, (frames,) * batch, (target.shape[1],) * batch)
