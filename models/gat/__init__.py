"""A graph attention network (Veličković et al., 2017), at its size for protein graphs: node labels."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, elu, leaky_relu

from benchsuite.zoo import model
from benchsuite.zoo.families.graphs import random_edges, summed

NODES, EDGES, FEATURES, LABELS = 2400, 34_000, 50, 121


class GraphAttention(nn.Module):
    def __init__(self, inputs: int, heads: int, width: int) -> None:
        super().__init__()
        self.values = nn.Linear(inputs, heads * width, bias=False)
        self.scoring = nn.Parameter(torch.randn(2, 1, heads, width) / width**0.5)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """Each node's heads: a mean of its sources' values, weighted by a softmax over its edges."""
        values, (sources, targets) = self.values(nodes).unflatten(1, self.scoring.shape[2:]), edges
        as_source, as_target = (values * self.scoring).sum(dim=-1)
        scores = leaky_relu(as_source.index_select(0, sources) + as_target.index_select(0, targets), 0.2)
        places = targets[:, None].expand_as(scores)
        highest = torch.zeros_like(as_target).scatter_reduce_(0, places, scores.detach(), "amax", include_self=False)
        weights = (scores - highest.index_select(0, targets)).exp()[..., None]
        return summed(weights * values.index_select(0, sources), targets, len(nodes)) / summed(
            weights, targets, len(nodes)
        )


class GAT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GraphAttention(FEATURES, 4, 256), GraphAttention(1024, 4, 256)
        self.last = GraphAttention(1024, 6, LABELS)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        nodes = elu(self.first(nodes, edges).flatten(1))
        logits: Tensor = self.last(elu(nodes + self.second(nodes, edges).flatten(1)), edges).mean(dim=1)
        return logits


class Model(model.Model):
    unit = "graphs"

    def build(self) -> nn.Module:
        return GAT()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        """Each node also has an edge to itself."""
        nodes = self.batch_size * NODES
        edges = torch.cat([random_edges(self.batch_size, NODES, EDGES), torch.arange(nodes).expand(2, -1)], dim=1)
        return (torch.randn(nodes, FEATURES), edges), torch.rand(nodes, LABELS).round()

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(output.float(), target)
