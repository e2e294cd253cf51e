"""A radiance field after NeRF (Mildenhall et al., 2020): rendering rays from 64 points each."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize, softplus

from benchsuite.zoo import model

POINTS, NEAR, FAR = 64, 2.0, 6.0
WIDTH, POSITION_OCTAVES, DIRECTION_OCTAVES = 256, 10, 4


def encoded(vectors: Tensor, octaves: int) -> Tensor:
    angles = (vectors[..., None] * 2 ** torch.arange(octaves, device=vectors.device)).flatten(-2)
    return torch.cat([vectors, angles.sin(), angles.cos()], dim=-1)


def stack(inputs: int, layers: int) -> nn.Module:
    widths = [inputs] + [WIDTH] * (layers - 1)
    return nn.Sequential(*(layer for width in widths for layer in (nn.Linear(width, WIDTH), nn.ReLU())))


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        position, direction = 3 + 6 * POSITION_OCTAVES, 3 + 6 * DIRECTION_OCTAVES
        self.early, self.late = stack(position, 5), stack(position + WIDTH, 3)
        self.density, self.feature = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, WIDTH)
        self.colour = nn.Sequential(nn.Linear(WIDTH + direction, 128), nn.ReLU(), nn.Linear(128, 3), nn.Sigmoid())

    def forward(self, origins: Tensor, directions: Tensor) -> Tensor:
        depths = torch.linspace(NEAR, FAR, POINTS, device=origins.device, dtype=origins.dtype)[:, None]
        points = encoded(origins[:, None] + depths * directions[:, None], POSITION_OCTAVES)
        views = encoded(directions, DIRECTION_OCTAVES)[:, None].expand(-1, POINTS, -1)
        hidden = self.late(torch.cat([points, self.early(points)], dim=-1))
        colours: Tensor = self.colour(torch.cat([self.feature(hidden), views], dim=-1))
        # With the paper's ReLU, random weights can leave all of space empty, and every gradient zero.
        thickness = softplus(self.density(hidden)) * (FAR - NEAR) / POINTS
        reaching = (thickness - thickness.cumsum(dim=1)).exp()
        return (colours * reaching * -(-thickness).expm1()).sum(dim=1)


class Model(model.Model):
    unit = "rays"

    def build(self) -> nn.Module:
        return Field()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        """Cameras on a sphere look roughly at its centre."""
        origins = (NEAR + FAR) / 2 * normalize(torch.randn(self.batch_size, 3))
        return (origins, normalize(torch.randn(self.batch_size, 3) - origins)), torch.rand(self.batch_size, 3)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return mse_loss(output.float(), target)
