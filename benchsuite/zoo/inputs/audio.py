"""Makes batches of audio. Files are read with soundfile, because torchaudio.load needs FFmpeg."""

import os
from pathlib import Path
from typing import ClassVar

import soundfile
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad
from torchaudio.functional import resample

from benchsuite.zoo.loading.sources import draw
from benchsuite.zoo.model import Model

SAMPLE_RATE = 16_000


def read_audio(path: Path, seconds: int, sample_rate: int = SAMPLE_RATE) -> Tensor:
    """The start of a recording in mono, padded with silence to the full length."""
    with soundfile.SoundFile(os.fsencode(path)) as recording:
        frames = recording.read(seconds * recording.samplerate, dtype="float32", always_2d=True)
        rate = recording.samplerate
    if not len(frames):
        raise ValueError("the recording is empty")
    waveform: Tensor = resample(torch.from_numpy(frames).mean(dim=1), rate, sample_rate)
    if not waveform.isfinite().all():
        raise ValueError("the recording has samples that are NaN or infinite")
    return pad(waveform, (0, seconds * sample_rate - len(waveform)))


class AudioModel(Model):
    unit = "audio seconds"
    seconds: ClassVar[int] = 5
    sample_rate: ClassVar[int] = SAMPLE_RATE

    @property
    def units_per_sample(self) -> float:
        return self.seconds

    def waveforms(self, per_sample: int = 1) -> Tensor:
        """One row per recording, with zero mean and unit variance. Synthetic recordings are white noise."""
        count = self.batch_size * per_sample
        if self.data.path is None:
            waveforms = torch.randn(count, self.seconds * self.sample_rate)
        else:
            drawn = draw(self.data.path, "audio", count, self._read, self.options.seed, self.warnings)
            waveforms = torch.stack([waveform for _, waveform in drawn])
        return layer_norm(waveforms, waveforms.shape[1:])

    def _read(self, path: Path) -> Tensor:
        return read_audio(path, self.seconds, self.sample_rate)
