"""HuBERT base (Hsu et al., 2021): speech features, learnt by predicting masked clusters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchaudio.models import hubert_pretrain_base

from benchsuite.zoo.inputs.audio import AudioModel
from benchsuite.zoo.model import Inputs

CLUSTERS = 100
WINDOW, HOP = 400, 320
PENALTY_WEIGHT = 10


class HuBERT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # Layer drop would skip layers at random, and so change the work from step to step.
        self.network = hubert_pretrain_base(encoder_layer_drop=0.0, num_classes=CLUSTERS)

    def forward(self, waveforms: Tensor, clusters: Tensor, lengths: Tensor) -> Any:
        return self.network(waveforms, clusters, lengths) if self.training else self.network.wav2vec2(waveforms)[0]


class Model(AudioModel):
    def build(self) -> nn.Module:
        return HuBERT()

    def make_batch(self) -> tuple[Inputs, None]:
        samples = self.seconds * self.sample_rate
        clusters = torch.randint(CLUSTERS, (self.batch_size, 1 + (samples - WINDOW) // HOP))
        return (self.waveforms(), clusters, torch.full((self.batch_size,), samples)), None

    def loss(self, output: tuple[Tensor, Tensor, Tensor], target: None) -> Tensor:
        """In the network's logits, index 0 is the true cluster of each masked frame."""
        masked, _, penalty = output
        return cross_entropy(masked, masked.new_zeros(len(masked), dtype=torch.long)) + PENALTY_WEIGHT * penalty
