"""A deep autoencoder (Kuchaiev and Ginsburg, 2017) over 197,951 items: predicting ratings."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from benchsuite.zoo import model

ITEMS, RATED = 197_951, 200
WIDTHS = (ITEMS, 512, 512, 1024, 512, 512, ITEMS)


class Model(model.Model):
    unit = "users"

    def build(self) -> nn.Module:
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.SELU()) for pair in pairwise(WIDTHS)))
        return layers.insert(3, nn.Dropout(0.8))

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        """An item that the user has not rated is 0."""
        rated = torch.randint(ITEMS, (self.batch_size, RATED))
        ratings = torch.zeros(self.batch_size, ITEMS).scatter_(1, rated, torch.randint_like(rated, 1, 6).float())
        return (ratings,), ratings

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        is_rated = target > 0
        return ((output.float() - target).square() * is_rated).sum() / is_rated.sum()
