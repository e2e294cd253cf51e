"""The family of torchaudio's speech models. Audio is read with soundfile: torchaudio.load needs FFmpeg."""

from pathlib import Path
from typing import Any, ClassVar

import soundfile
import torch
from torch import Tensor
from torch.nn.functional import ctc_loss, layer_norm, pad
from torchaudio.functional import resample

from benchsuite.zoo.files import draw
from benchsuite.zoo.model import Inputs, Model

SAMPLE_RATE = 16_000
CHARACTERS_PER_SECOND = 12


def read_audio(path: Path, seconds: int) -> Tensor:
    """The start of a recording as 16 kHz mono, padded with silence to the full length."""
    with soundfile.SoundFile(path) as recording:
        frames = recording.read(seconds * recording.samplerate, dtype="float32", always_2d=True)
        rate = recording.samplerate
    if not len(frames):
        raise ValueError("the recording is empty")
    waveform: Tensor = resample(torch.from_numpy(frames).mean(dim=1), rate, SAMPLE_RATE)
    return pad(waveform, (0, seconds * SAMPLE_RATE - len(waveform)))


class SpeechRecognizer(Model):
    """Its first output is batch × frames × `characters` logits, trained with CTC. Character 0 is the blank."""

    characters: ClassVar[int] = 32
    seconds: ClassVar[int] = 5

    def features(self, waveforms: Tensor) -> Inputs:
        """The module's inputs, from waveforms of zero mean and unit variance."""
        return (waveforms,)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """Targets are seeded characters: the cost of CTC follows their number, which must not depend on the data."""
        target = torch.randint(1, self.characters, (self.batch_size, self.seconds * CHARACTERS_PER_SECOND))
        if self.data.path is None:
            waveforms = torch.randn(self.batch_size, self.seconds * SAMPLE_RATE)
        else:
            drawn = draw(self.data.path, "audio", self.batch_size, self._read, self.options.seed, self.warnings)
            waveforms = torch.stack([waveform for _, waveform in drawn])
        return self.features(layer_norm(waveforms, waveforms.shape[1:])), target

    def _read(self, path: Path) -> Tensor:
        return read_audio(path, self.seconds)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        log_probabilities = output[0].float().log_softmax(dim=-1).transpose(0, 1)
        frames, batch, _ = log_probabilities.shape
        return ctc_loss(log_probabilities, target, (frames,) * batch, (target.shape[1],) * batch)
