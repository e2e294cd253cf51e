"""Stable Diffusion 2's U-Net (Rombach et al., 2021): one denoising step for a 512 px image. Eval only."""

from typing import Any

import diffusers
import torch
from torch import nn

from benchsuite.zoo import model
from benchsuite.zoo.families.diffusion import noised

TOKENS, TEXT_WIDTH = 77, 1024


class Model(model.Model):
    unit = "images"
    latent_side = 64

    def build(self) -> nn.Module:
        library: Any = diffusers
        module: nn.Module = library.UNet2DConditionModel(
            cross_attention_dim=TEXT_WIDTH, attention_head_dim=(5, 10, 20, 20), use_linear_projection=True
        )
        return module

    def make_batch(self) -> tuple[model.Inputs, None]:
        latents, timesteps, _ = noised(torch.randn(self.batch_size, 4, self.latent_side, self.latent_side))
        return (latents, timesteps, torch.randn(self.batch_size, TOKENS, TEXT_WIDTH)), None
