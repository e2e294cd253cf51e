"""What the diffusion models have in common."""

import math

import torch
from torch import Tensor

TIMESTEPS = 1000


def timestep_features(timesteps: Tensor, width: int) -> Tensor:
    """Sines and cosines of each timestep, at frequencies from 1 down to 1/10,000."""
    rates = torch.exp(-math.log(10_000) * torch.arange(width // 2, device=timesteps.device) / (width // 2))
    angles = timesteps[:, None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def noised(clean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds noise with the linear schedule of Ho et al. (2020). Returns the noisy samples, timesteps and noise."""
    timesteps = torch.randint(TIMESTEPS, (len(clean),))
    kept = (1 - torch.linspace(1e-4, 0.02, TIMESTEPS)).cumprod(dim=0)[timesteps].view(-1, 1, 1, 1)
    noise = torch.randn_like(clean)
    return kept.sqrt() * clean + (1 - kept).sqrt() * noise, timesteps, noise
