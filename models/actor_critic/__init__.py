"""The Atari network of Mnih et al. (2015) as an actor and critic, trained by PPO (Schulman et al., 2017)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from benchsuite.zoo import model

FRAMES, SIDE, ACTIONS = 4, 84, 6
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.1, 0.5, 0.01


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for shape in ((FRAMES, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            self.trunk.extend([nn.Conv2d(*shape), nn.ReLU()])
        self.trunk.extend([nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()])
        self.actor, self.critic = nn.Linear(512, ACTIONS), nn.Linear(512, 1)

    def forward(self, screens: Tensor) -> tuple[Tensor, Tensor]:
        features = self.trunk(screens)
        return self.actor(features), self.critic(features)


class Model(model.Model):
    unit = "observations"

    def build(self) -> nn.Module:
        return ActorCritic()

    def make_batch(self) -> tuple[model.Inputs, tuple[Tensor, ...]]:
        """Rollout data as a uniformly random policy would collect it."""
        actions = torch.randint(ACTIONS, (self.batch_size, 1))
        advantages, returns = torch.randn(2, self.batch_size, 1)
        return (torch.rand(self.batch_size, FRAMES, SIDE, SIDE),), (actions, advantages, returns)

    def loss(self, output: tuple[Tensor, Tensor], target: tuple[Tensor, ...]) -> Tensor:
        actions, advantages, returns = target
        log_policy, values = output[0].float().log_softmax(dim=1), output[1].float()
        ratios = (log_policy.gather(1, actions) + math.log(ACTIONS)).exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        entropy = -(log_policy.exp() * log_policy).sum(dim=1).mean()
        return VALUE_WEIGHT * mse_loss(values, returns) - gain - ENTROPY_WEIGHT * entropy
