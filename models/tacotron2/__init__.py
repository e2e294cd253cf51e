"""Tacotron 2 (Shen et al., 2017): text to spectrogram, with each previous frame given."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss
from torchaudio.models import Tacotron2
from torchaudio.transforms import MelSpectrogram

from benchsuite.zoo.inputs.audio import AudioModel
from benchsuite.zoo.model import Inputs

SYMBOLS, SYMBOLS_PER_SECOND = 148, 16


class Model(AudioModel):
    seconds, sample_rate = 2, 22_050

    def build(self) -> nn.Module:
        module: nn.Module = Tacotron2(n_symbol=SYMBOLS)
        return module

    def make_batch(self) -> tuple[Inputs, tuple[Tensor, Tensor]]:
        text = torch.randint(SYMBOLS, (self.batch_size, SYMBOLS_PER_SECOND * self.seconds))
        mels = MelSpectrogram(self.sample_rate, n_fft=1024, hop_length=256, n_mels=80)(self.waveforms()).log1p()
        stops = torch.zeros(self.batch_size, mels.shape[-1])
        stops[:, -1] = 1
        text_lengths, mel_lengths = (torch.full((self.batch_size,), rows.shape[-1]) for rows in (text, mels))
        return (text, text_lengths, mels, mel_lengths), (mels, stops)

    def loss(self, output: tuple[Tensor, ...], target: tuple[Tensor, Tensor]) -> Tensor:
        rough, refined, stop_logits = (tensor.float() for tensor in output[:3])
        mels, stops = target
        return mse_loss(rough, mels) + mse_loss(refined, mels) + binary_cross_entropy_with_logits(stop_logits, stops)
