"""GraphSAGE (Hamilton et al., 2017), as OGB's arXiv baseline has it: node classification."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchsuite.zoo import model

NODES, EDGES_PER_NODE = 10_000, 14
FEATURES, WIDTH, CLASSES = 128, 256, 40


class MeanAggregation(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.own, self.neighbours = nn.Linear(inputs, outputs, bias=False), nn.Linear(inputs, outputs)

    def forward(self, nodes: Tensor, edges: Tensor, degrees: Tensor) -> Tensor:
        sums = torch.zeros_like(nodes).index_add_(0, edges[1], nodes.index_select(0, edges[0]))
        mixed: Tensor = self.own(nodes) + self.neighbours(sums / degrees)
        return mixed


class GraphSAGE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MeanAggregation(*pair) for pair in pairwise((FEATURES, WIDTH, WIDTH, CLASSES)))
        self.between = nn.ModuleList(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout()) for _ in range(2))

    def forward(self, nodes: Tensor, edges: Tensor, degrees: Tensor) -> Tensor:
        for layer, between in zip(self.layers, self.between, strict=False):
            nodes = between(layer(nodes, edges, degrees))
        logits: Tensor = self.layers[-1](nodes, edges, degrees)
        return logits


class Model(model.Model):
    """A sample is a random graph, in which a few nodes have many edges."""

    unit = "nodes"

    @property
    def units_per_sample(self) -> float:
        return NODES

    def build(self) -> nn.Module:
        return GraphSAGE()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        nodes = self.batch_size * NODES
        ends = (NODES * torch.rand(2, self.batch_size, EDGES_PER_NODE * NODES).square()).long()
        edges = (ends + torch.arange(0, nodes, NODES)[:, None]).flatten(1)
        degrees = edges[1].bincount(minlength=nodes).clamp(min=1)[:, None]
        return (torch.randn(nodes, FEATURES), edges, degrees), torch.randint(CLASSES, (nodes,))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)
