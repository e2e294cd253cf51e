"""Conv-TasNet (Luo and Mesgarani, 2018): separating two speakers."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torchaudio.models import conv_tasnet_base

from benchsuite.zoo.inputs.audio import AudioModel
from benchsuite.zoo.model import Inputs


class Model(AudioModel):
    seconds, sample_rate = 3, 8000

    def build(self) -> nn.Module:
        module: nn.Module = conv_tasnet_base(num_sources=2)
        return module

    def make_batch(self) -> tuple[Inputs, Tensor]:
        speakers = self.waveforms(2).view(self.batch_size, 2, -1)
        return (speakers.sum(dim=1, keepdim=True),), speakers

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The negative scale-invariant signal-to-noise ratio, for the better permutation of the speakers."""
        centred = output.float() - output.float().mean(dim=-1, keepdim=True)
        signal = cosine_similarity(centred, torch.stack([target, target.flip(1)]), dim=-1).square()
        decibels = 10 * torch.log10((signal + 1e-4) / (1 - signal + 1e-4))
        return -decibels.mean(dim=-1).amax(dim=0).mean()
