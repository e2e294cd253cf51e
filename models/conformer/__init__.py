"""Conformer (Gulati et al., 2020), the medium encoder with a CTC head: speech recognition."""

import torch
from torch import Tensor, nn
from torchaudio.models import Conformer
from torchaudio.transforms import MelSpectrogram

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.torchaudio import SAMPLE_RATE, SpeechRecognizer

MELS, WIDTH = 80, 256


class ConformerCTC(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.subsample = nn.Sequential(
            nn.Conv1d(MELS, WIDTH, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv1d(WIDTH, WIDTH, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.encoder = Conformer(WIDTH, 4, 4 * WIDTH, num_layers=16, depthwise_conv_kernel_size=31, dropout=0.1)
        self.head = nn.Linear(WIDTH, characters)

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        frames = self.subsample(mels).transpose(1, 2)
        lengths = torch.full((len(frames),), frames.shape[1], device=frames.device)
        encoded, lengths = self.encoder(frames, lengths)
        return self.head(encoded), lengths


class Model(SpeechRecognizer):
    def build(self) -> nn.Module:
        return ConformerCTC(self.characters)

    def features(self, waveforms: Tensor) -> Inputs:
        mels = MelSpectrogram(SAMPLE_RATE, n_fft=512, win_length=400, hop_length=160, n_mels=MELS)(waveforms)
        return (mels.log1p(),)
