"""Stable Diffusion's autoencoder (Rombach et al., 2021): an image to latents and back. Eval only."""

from typing import Any

import diffusers
from torch import nn

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs


class Model(ImageModel):
    image_side = 256
    mean = std = (0.5, 0.5, 0.5)

    def build(self) -> nn.Module:
        library: Any = diffusers
        module: nn.Module = library.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
        return module

    def make_batch(self) -> tuple[Inputs, None]:
        return (self.images(),), None
