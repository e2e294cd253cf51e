"""Emformer RNN-T (Shi et al., 2020): streaming speech recognition."""

from typing import Any

import torch
from torch import Tensor, nn
from torchaudio.functional import rnnt_loss
from torchaudio.models import emformer_rnnt_base
from torchaudio.transforms import MelSpectrogram

from benchsuite.zoo.inputs.audio import AudioModel
from benchsuite.zoo.model import Inputs

BLANK = 4096
TOKENS_PER_SECOND = 4
# In frames of 10 ms.
SEGMENT, LOOK_AHEAD = 16, 4


class Transducer(nn.Module):
    """Trains on whole utterances. In eval it streams, and always emits one token per segment."""

    def __init__(self) -> None:
        super().__init__()
        self.network = emformer_rnnt_base(BLANK + 1)

    def forward(self, mels: Tensor, tokens: Tensor) -> Any:
        if self.training:
            return self.network(mels, _lengths(mels), tokens, _lengths(tokens))[0]
        heard = said = None
        encodings, emitted = [], [tokens[:, :1]]
        for segment in mels.unfold(1, SEGMENT + LOOK_AHEAD, SEGMENT).mT.unbind(1):
            encoded, frames, heard = self.network.transcribe_streaming(segment, _lengths(segment), heard)
            predicted, ones, said = self.network.predict(emitted[-1], _lengths(emitted[-1]), said)
            emitted.append(self.network.join(encoded, frames, predicted, ones)[0][:, -1].argmax(dim=-1))
            encodings.append(encoded)
        return torch.cat(emitted[1:], dim=1), torch.cat(encodings, dim=1)


def _lengths(batch: Tensor) -> Tensor:
    return torch.full(batch.shape[:1], batch.shape[1], dtype=torch.int32, device=batch.device)


class Model(AudioModel):
    def build(self) -> nn.Module:
        if self.test == "eval" and self.options.precision in ("fp16", "bf16"):
            raise NotImplementedError("torchaudio's Emformer keeps its streaming state in fp32. Use --precision amp.")
        return Transducer()

    def make_batch(self) -> tuple[Inputs, Tensor]:
        target = torch.randint(BLANK, (self.batch_size, TOKENS_PER_SECOND * self.seconds), dtype=torch.int32)
        mels = MelSpectrogram(self.sample_rate, n_fft=512, win_length=400, hop_length=160, n_mels=80)(self.waveforms())
        frames = (mels.shape[-1] - LOOK_AHEAD) // SEGMENT * SEGMENT + LOOK_AHEAD
        return (mels[..., :frames].log1p().mT.contiguous(), nn.functional.pad(target, (1, 0), value=BLANK)), target

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        loss: Tensor = rnnt_loss(output.float(), target, _lengths(output), _lengths(target), blank=BLANK)
        return loss

    def comparable(self, output: tuple[Tensor, Tensor]) -> Tensor:
        return output[1]
