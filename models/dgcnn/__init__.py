"""DGCNN (Wang et al., 2018), which finds each point's neighbours again in every layer: classifying point clouds."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchsuite.zoo import model

POINTS, NEIGHBOURS, WIDTHS, CLASSES = 1024, 20, (3, 64, 64, 128, 256), 40


def dense(inputs: int, outputs: int, bias: bool = False) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, bias), nn.BatchNorm1d(outputs), nn.LeakyReLU(0.2))


class EdgeConv(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.edge = dense(2 * inputs, outputs)

    def forward(self, points: Tensor) -> Tensor:
        fixed = points.detach()
        nearest = (2 * fixed @ fixed.mT - fixed.square().sum(dim=-1)[:, None]).topk(NEIGHBOURS).indices
        others = points[torch.arange(len(points), device=points.device)[:, None, None], nearest]
        own = points[:, :, None].expand_as(others)
        edges: Tensor = self.edge(torch.cat([others - own, own], dim=-1).flatten(0, 2))
        return edges.view(*nearest.shape, -1).amax(dim=2)


class DGCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EdgeConv(*pair) for pair in pairwise(WIDTHS))
        self.merge = dense(sum(WIDTHS[1:]), 1024)
        self.head = nn.Sequential(
            dense(2048, 512), nn.Dropout(), dense(512, 256, bias=True), nn.Dropout(), nn.Linear(256, CLASSES)
        )

    def forward(self, points: Tensor) -> Tensor:
        levels = []
        for layer in self.layers:
            levels.append(points := layer(points))
        merged = self.merge(torch.cat(levels, dim=-1).flatten(0, 1)).unflatten(0, (-1, POINTS))
        logits: Tensor = self.head(torch.cat([merged.amax(dim=1), merged.mean(dim=1)], dim=1))
        return logits


class Model(model.Model):
    unit = "clouds"
    least_train_batch_size = 2  # It has batch norm after global pooling.

    def build(self) -> nn.Module:
        return DGCNN()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        return (torch.randn(self.batch_size, POINTS, 3),), torch.randint(CLASSES, (self.batch_size,))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)
