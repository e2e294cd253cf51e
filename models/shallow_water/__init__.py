"""The shallow water equations by finite differences, with no parameters: 10 time steps. Eval only."""

import torch
from torch import Tensor, nn

from benchsuite.zoo import model

SIDE, TIME_STEPS, GRAVITY, TIME_PER_CELL = 512, 10, 9.81, 0.05


class LaxFriedrichs(nn.Module):
    """One time step, on a grid whose edges wrap around."""

    def forward(self, state: Tensor) -> Tensor:
        depth, east, north = state.unbind(1)
        pressure, across = GRAVITY / 2 * depth.square(), east * north / depth
        fluxes = [east, east.square() / depth + pressure, across], [north, across, north.square() / depth + pressure]
        after = torch.zeros_like(state)
        for dim, parts in zip((-1, -2), fluxes, strict=True):
            flux = torch.stack(parts, dim=1)
            mean = (state.roll(1, dim) + state.roll(-1, dim)) / 4
            after = after + mean - TIME_PER_CELL / 2 * (flux.roll(-1, dim) - flux.roll(1, dim))
        return after


class Model(model.Model):
    unit = "grids"

    def build(self) -> nn.Module:
        return nn.Sequential(*(LaxFriedrichs() for _ in range(TIME_STEPS)))

    def make_batch(self) -> tuple[model.Inputs, None]:
        """The water's depth, and its flow in two directions."""
        state = 0.1 * torch.rand(self.batch_size, 3, SIDE, SIDE)
        state[:, 0] += 1
        return (state,), None
