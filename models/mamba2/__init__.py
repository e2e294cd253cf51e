"""Mamba-2 130M (Dao and Gu, 2024), a state-space model: causal language modelling."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.model import Inputs

VOCABULARY, WIDTH, LAYERS = 50_288, 768, 24
STATE, HEAD_WIDTH, KERNEL, CHUNK = 128, 64, 4, 64


def scan(values: Tensor, log_decays: Tensor, writes: Tensor, reads: Tensor) -> Tensor:
    """For each head, state = decay × state + value ⊗ write and output = state · read, a chunk of tokens at a time."""
    values = values.unflatten(1, (-1, CHUNK)).transpose(2, 3)  # Batch, chunk, head, token, channel.
    decayed = log_decays.float().unflatten(1, (-1, CHUNK)).transpose(2, 3).cumsum(dim=-1)[..., None]
    writes, reads = (tensor.unflatten(1, (-1, 1, CHUNK)) for tensor in (writes, reads))

    future = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=values.device).triu(1)
    between = (decayed - decayed.mT).masked_fill(future, -math.inf).exp().to(values.dtype)
    within_chunk = (reads @ writes.mT * between) @ values

    to_the_end = decayed[..., -1:, :]
    added = (values * (to_the_end - decayed).exp().to(values.dtype)).mT @ writes
    states = [torch.zeros_like(added[:, 0])]
    for kept, new in zip(to_the_end.exp().to(values.dtype).unbind(1)[:-1], added.unbind(1), strict=False):
        states.append(kept * states[-1] + new)
    from_before = decayed.exp().to(values.dtype) * (reads @ torch.stack(states, dim=1).mT)
    outputs: Tensor = within_chunk + from_before
    return outputs.transpose(2, 3).flatten(1, 2)


class Mixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.heads = 2 * width, 2 * width // HEAD_WIDTH
        mixed = self.inner + 2 * STATE
        self.in_proj = nn.Linear(width, self.inner + mixed + self.heads, bias=False)
        self.conv1d = nn.Conv1d(mixed, mixed, KERNEL, padding=KERNEL - 1, groups=mixed)
        self.dt_bias = nn.Parameter(torch.logspace(-3, -1, self.heads).expm1().log())
        self.A_log = nn.Parameter(torch.empty(self.heads).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(self.heads))
        self.norm = nn.RMSNorm(self.inner, eps=1e-5)
        self.out_proj = nn.Linear(self.inner, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        gate, mixed, steps = self.in_proj(tokens).split([self.inner, self.inner + 2 * STATE, self.heads], dim=-1)
        mixed = silu(self.conv1d(mixed.mT)[..., : tokens.shape[1]]).mT
        values, writes, reads = mixed.split([self.inner, STATE, STATE], dim=-1)
        values, steps = values.unflatten(-1, (self.heads, HEAD_WIDTH)), softplus(steps + self.dt_bias)
        scanned = scan(values * steps[..., None], -steps * self.A_log.exp(), writes, reads) + self.D[:, None] * values
        output: Tensor = self.out_proj(self.norm(scanned.flatten(2) * silu(gate)))
        return output


class Mamba2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.Sequential(nn.RMSNorm(WIDTH, eps=1e-5), Mixer(WIDTH)) for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        stream = self.embedding(tokens)
        for layer in self.layers:
            stream = stream + layer(stream)
        logits: Tensor = self.head(self.norm(stream))
        return logits


class Model(TextModel):
    """transformers has this model too, but without the authors' CUDA packages it needs gigabytes per layer."""

    unit = "tokens"
    length = 512

    @property
    def units_per_sample(self) -> float:
        return self.length

    def build(self) -> nn.Module:
        return Mamba2()

    def make_batch(self) -> tuple[Inputs, Tensor]:
        tokens = torch.randint(VOCABULARY, (self.batch_size, self.length + 1))
        return (tokens[:, :-1].contiguous(),), tokens[:, 1:].contiguous()

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self.token_loss(output, target)
