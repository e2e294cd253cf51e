"""pix2pix (Isola et al., 2016), with a U-Net generator: translating paired images."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, softplus

from benchsuite.zoo.families.translation import Translation, opposed, patch_discriminator

WIDTHS, L1_WEIGHT = (64, 128, 256, 512, 512, 512, 512, 512), 100


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.up = nn.ModuleList([nn.Conv2d(3, WIDTHS[0], 4, 2, 1, bias=False)]), nn.ModuleList()
        for level, (outer, inner) in enumerate(pairwise(WIDTHS), 2):
            is_lowest = level == len(WIDTHS)
            shrink = nn.Conv2d(outer, inner, 4, 2, 1, bias=False)
            grow = nn.ConvTranspose2d(inner if is_lowest else 2 * inner, outer, 4, 2, 1, bias=False)
            self.down.append(
                nn.Sequential(nn.LeakyReLU(0.2), shrink, nn.Identity() if is_lowest else nn.BatchNorm2d(inner))
            )
            self.up.insert(0, nn.Sequential(nn.ReLU(), grow, nn.BatchNorm2d(outer)))
        self.head = nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(2 * WIDTHS[0], 3, 4, 2, 1), nn.Tanh())

    def forward(self, maps: Tensor) -> Tensor:
        skips = []
        for layer in self.down:
            skips.append(maps := layer(maps))
        for layer, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            maps = torch.cat([skip, layer(maps)], dim=1)
        images: Tensor = self.head(maps)
        return images


class Pix2Pix(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.discriminator = Generator(), patch_discriminator(6, nn.BatchNorm2d)

    def forward(self, source: Tensor, wanted: Tensor) -> tuple[Tensor, ...]:
        fake = self.generator(source)
        judged = (wanted, opposed(fake)) if self.training else ()
        return fake, *(self.discriminator(torch.cat([source, image], dim=1)) for image in judged)


class Model(Translation):
    image_side = 256

    def build(self) -> nn.Module:
        return Pix2Pix()

    def loss(self, output: tuple[Tensor, ...], target: tuple[Tensor, Tensor]) -> Tensor:
        fake, on_real, on_fake = output
        return L1_WEIGHT * l1_loss(fake.float(), target[1]) + softplus(-on_real).mean() + softplus(on_fake).mean()
