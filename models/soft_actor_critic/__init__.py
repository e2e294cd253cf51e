"""Soft actor-critic (Haarnoja et al., 2018), with two critics and their slow copies: continuous control."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import mse_loss
from torch.optim.swa_utils import get_ema_multi_avg_fn

from benchsuite.zoo import model

STATE, ACTIONS, WIDTH = 376, 17, 256
DISCOUNT, TEMPERATURE, KEPT = 0.99, 0.2, 0.995


def perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    )


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = perceptron(STATE + ACTIONS, 1), perceptron(STATE + ACTIONS, 1)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        both = torch.cat([states, actions], dim=1)
        return torch.cat([self.first(both), self.second(both)], dim=1)


class Agent(nn.Module):
    """In eval only the actor runs."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critics = perceptron(STATE, 2 * ACTIONS), Critics()
        self.slow_critics = deepcopy(self.critics).requires_grad_(False)

    def act(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Random actions, and the logarithm of their density, up to a constant."""
        mean, log_scale = self.actor(states).chunk(2, dim=1)
        noise = torch.randn_like(mean)
        actions = (mean + log_scale.exp() * noise).tanh()
        return actions, -(noise.square() / 2 + log_scale + (1.001 - actions.float().square()).log()).sum(dim=1)

    def forward(self, states: Tensor, actions: Tensor, later: Tensor) -> tuple[Tensor, ...]:
        if not self.training:
            return (self.actor(states)[:, :ACTIONS].tanh(),)
        with torch.no_grad():
            next_actions, density = self.act(later)
            future = self.slow_critics(later, next_actions).amin(dim=1) - TEMPERATURE * density
        chosen, density = self.act(states)
        fixed = {name: parameter.detach() for name, parameter in self.critics.named_parameters()}
        gain = functional_call(self.critics, fixed, (states, chosen)).amin(dim=1) - TEMPERATURE * density
        return self.critics(states, actions), future, gain


class Model(model.Model):
    unit = "transitions"

    def build(self) -> nn.Module:
        self._agent = Agent()
        return self._agent

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        states, later = torch.randn(2, self.batch_size, STATE)
        return (states, torch.randn(self.batch_size, ACTIONS).tanh(), later), torch.randn(self.batch_size)

    def loss(self, output: tuple[Tensor, ...], target: Tensor) -> Tensor:
        values, future, gain = (each.float() for each in output)
        return mse_loss(values, (target + DISCOUNT * future)[:, None].expand_as(values)) - gain.mean()

    def make_optimizer(self) -> torch.optim.Optimizer:
        optimizer, average = super().make_optimizer(), get_ema_multi_avg_fn(KEPT)
        slow, fast = self._agent.slow_critics, self._agent.critics
        optimizer.register_step_post_hook(lambda *_: average([*slow.parameters()], [*fast.parameters()], None))
        return optimizer
