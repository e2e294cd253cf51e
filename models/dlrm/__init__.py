"""A recommender after DLRM (Naumov et al., 2019): click prediction from 26 sparse features."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from benchsuite.zoo import model

DENSE, TABLES, ROWS, WIDTH, LOOKUPS = 13, 26, 100_000, 32, 8


def perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class DLRM(nn.Module):
    pairs: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.bottom = perceptron(DENSE, 512, 256, WIDTH)
        self.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True) for _ in range(TABLES))
        for weight in self.tables.parameters():
            nn.init.normal_(weight, std=(LOOKUPS * WIDTH) ** -0.5)
        rows, columns = torch.tril_indices(TABLES + 1, TABLES + 1, offset=-1)
        self.register_buffer("pairs", rows * (TABLES + 1) + columns, persistent=False)
        self.top = perceptron(WIDTH + len(rows), 512, 256).append(nn.Linear(256, 1))

    def forward(self, dense: Tensor, sparse: list[Tensor]) -> Tensor:
        dense = self.bottom(dense)
        features = torch.stack([dense, *(table(rows) for table, rows in zip(self.tables, sparse, strict=True))], dim=1)
        interactions = (features @ features.mT).flatten(1).index_select(1, self.pairs)
        logits: Tensor = self.top(torch.cat([dense, interactions], dim=1))
        return logits


class Model(model.Model):
    def build(self) -> nn.Module:
        return DLRM()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        """The embedding indices follow Zipf's law, like the popularity of real items."""
        sparse = [(ROWS ** torch.rand(self.batch_size, LOOKUPS)).long() - 1 for _ in range(TABLES)]
        return (torch.randn(self.batch_size, DENSE), sparse), torch.rand(self.batch_size, 1).round()

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(output.float(), target)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Sparse SGD updates only the embedding rows that the batch used."""
        return torch.optim.SGD(self.module.parameters(), lr=1e-3)
