"""The U-Net of DDPM (Ho et al., 2020): one denoising step on 32 px images."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, scaled_dot_product_attention, silu

from benchsuite.zoo.families.diffusion import noised, timestep_features
from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

WIDTHS, ATTENDING_LEVEL, TIME_WIDTH = (128, 256, 256, 256), 1, 512


def convolution(inputs: int, outputs: int, dropout: float = 0.0) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Dropout(dropout), nn.Conv2d(inputs, outputs, 3, 1, 1))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.GroupNorm(32, width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, maps: Tensor) -> Tensor:
        pixels = self.norm(maps).flatten(2).mT[:, None]
        attended: Tensor = self.out(scaled_dot_product_attention(*self.qkv(pixels).chunk(3, dim=-1)))
        return maps + attended.mT.reshape(maps.shape)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, attends: bool) -> None:
        super().__init__()
        self.first, self.second = convolution(inputs, outputs), convolution(outputs, outputs, dropout=0.1)
        self.time = nn.Linear(TIME_WIDTH, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.attention = Attention(outputs) if attends else nn.Identity()

    def forward(self, maps: Tensor, time: Tensor) -> Tensor:
        change = self.second(self.first(maps) + self.time(time)[..., None, None])
        output: Tensor = self.attention(self.shortcut(maps) + change)
        return output


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(WIDTHS[0], TIME_WIDTH), nn.SiLU(), nn.Linear(TIME_WIDTH, TIME_WIDTH))
        self.stem = nn.Conv2d(3, WIDTHS[0], 3, 1, 1)
        self.down, skipped = nn.ModuleList(), [WIDTHS[0]]
        for level, width in enumerate(WIDTHS):
            self.down.extend(Block(inputs, width, level == ATTENDING_LEVEL) for inputs in (skipped[-1], width))
            skipped += [width, width]
            if level < len(WIDTHS) - 1:
                self.down.append(nn.Conv2d(width, width, 3, 2, 1))
                skipped.append(width)
        below = WIDTHS[-1]
        self.middle = nn.ModuleList(Block(below, below, attends) for attends in (True, False))
        self.up = nn.ModuleList()
        for level, width in reversed(list(enumerate(WIDTHS))):
            for inputs in (below, width, width):
                self.up.append(Block(inputs + skipped.pop(), width, level == ATTENDING_LEVEL))
            if level:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, 1, 1)))
            below = width
        self.head = convolution(WIDTHS[0], 3)

    def forward(self, images: Tensor, timesteps: Tensor) -> Tensor:
        time = silu(self.time(timestep_features(timesteps, WIDTHS[0]).to(images.dtype)))
        skips = [self.stem(images)]
        for layer in self.down:
            skips.append(layer(skips[-1], time) if isinstance(layer, Block) else layer(skips[-1]))
        maps = skips[-1]
        for layer in self.middle:
            maps = layer(maps, time)
        for layer in self.up:
            maps = layer(torch.cat([maps, skips.pop()], dim=1), time) if isinstance(layer, Block) else layer(maps)
        noise: Tensor = self.head(maps)
        return noise


class Model(ImageModel):
    image_side = 32
    mean = std = (0.5, 0.5, 0.5)

    def build(self) -> nn.Module:
        return UNet()

    def make_batch(self) -> tuple[Inputs, Tensor]:
        images, timesteps, noise = noised(self.images())
        return (images, timesteps), noise

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return mse_loss(output.float(), target)
