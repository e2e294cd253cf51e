"""Qwen3-Embedding-0.6B (Zhang et al., 2025): embedding a query and searching 100,000 documents. Eval only."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers import Qwen3Config, Qwen3Model

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import LanguageModel

WIDTH, DOCUMENTS, FOUND = 1024, 100_000, 10


class Search(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens: Tensor, documents: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the numbers of the nearest documents. A query's embedding is that of its last token."""
        scores, numbers = (normalize(self.decoder(tokens).last_hidden_state[:, -1]) @ documents.T).topk(FOUND)
        return scores, numbers


class Model(LanguageModel):
    architecture = Qwen3Model
    config = Qwen3Config(
        vocab_size=151_669,
        hidden_size=WIDTH,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    unit = "queries"
    eval_length = 32

    @property
    def units_per_sample(self) -> float:
        return 1

    def around(self, network: Any) -> nn.Module:
        return Search(network)

    def make_batch(self) -> tuple[Inputs, None]:
        return (self._rows(self.length), normalize(torch.randn(DOCUMENTS, WIDTH))), None

    def comparable(self, output: tuple[Tensor, Tensor]) -> Tensor:
        """Rounding can reorder documents with almost equal scores."""
        return output[0]
