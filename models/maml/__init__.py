"""MAML (Finn et al., 2017): learning five new characters from one image of each, with second-order gradients."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from benchsuite.zoo import model

WAYS, QUERIES, SIDE, WIDTH, INNER_RATE = 5, 25, 28, 64, 0.4


class MAML(nn.Module):
    """For each task, takes one gradient step on its examples, and then classifies its queries."""

    def __init__(self) -> None:
        super().__init__()
        self.learner = nn.Sequential()
        for inputs in (1, WIDTH, WIDTH, WIDTH):
            norm = nn.BatchNorm2d(WIDTH, track_running_stats=False)
            self.learner.extend([nn.Conv2d(inputs, WIDTH, 3, 2, 1), norm, nn.ReLU()])
        self.learner.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, WAYS)])

    def adapted(self, examples: Tensor) -> dict[str, Tensor]:
        weights = dict(self.learner.named_parameters())
        with torch.enable_grad():
            loss = cross_entropy(self.learner(examples), torch.arange(WAYS, device=examples.device))
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=self.training)
        return {name: weights[name] - INNER_RATE * slope for name, slope in zip(weights, slopes, strict=True)}

    def forward(self, examples: Tensor, queries: Tensor) -> Tensor:
        tasks = zip(examples, queries, strict=True)
        return torch.cat([functional_call(self.learner, self.adapted(seen), (asked,)) for seen, asked in tasks])


class Model(model.Model):
    unit = "tasks"

    def build(self) -> nn.Module:
        return MAML()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        images = tuple(torch.randn(self.batch_size, count, 1, SIDE, SIDE) for count in (WAYS, QUERIES))
        return images, torch.randint(WAYS, (self.batch_size * QUERIES,))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)
