"""Hybrid Demucs (Défossez, 2021): separating stereo music into four sources."""

from torch import Tensor, nn
from torch.nn.functional import l1_loss
from torchaudio.models import hdemucs_high

from benchsuite.zoo.inputs.audio import AudioModel
from benchsuite.zoo.model import Inputs

SOURCES = ["drums", "bass", "other", "vocals"]


class Model(AudioModel):
    seconds, sample_rate = 3, 44_100

    def build(self) -> nn.Module:
        module: nn.Module = hdemucs_high(SOURCES)
        module.get_submodule("time_encoder.4.norm1").requires_grad_(False)  # The library never calls it.
        return module

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """Each channel of each source is a separate recording."""
        sources = self.waveforms(2 * len(SOURCES)).view(self.batch_size, len(SOURCES), 2, -1)
        return (sources.sum(dim=1),), sources

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return l1_loss(output.float(), target)
