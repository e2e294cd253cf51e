"""DCGAN (Radford et al., 2015): generating 64 px images."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

LATENT, WIDTHS = 100, (64, 128, 256, 512)


class GAN(nn.Module):
    """In eval only the generator runs. In training one backward pass updates the generator and the discriminator."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.ConvTranspose2d(LATENT, WIDTHS[-1], 4, bias=False))
        for wide, narrow in pairwise((*WIDTHS[::-1], 3)):
            self.generator.extend(
                [nn.BatchNorm2d(wide), nn.ReLU(), nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False)]
            )
        self.generator.append(nn.Tanh())
        self.discriminator = nn.Sequential(nn.Conv2d(3, WIDTHS[0], 4, 2, 1, bias=False), nn.LeakyReLU(0.2))
        for narrow, wide in pairwise(WIDTHS):
            self.discriminator.extend(
                [nn.Conv2d(narrow, wide, 4, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.LeakyReLU(0.2)]
            )
        self.discriminator.append(nn.Conv2d(WIDTHS[-1], 1, 4, bias=False))

    def forward(self, noise: Tensor, real: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        fake: Tensor = self.generator(noise)
        if not self.training:
            return fake
        # The same images with the gradient reversed, so the generator maximises the discriminator's loss.
        return self.discriminator(real), self.discriminator(2 * fake.detach() - fake)


class Model(ImageModel):
    image_side = 64
    mean = std = (0.5, 0.5, 0.5)

    def build(self) -> nn.Module:
        return GAN()

    def make_batch(self) -> tuple[Inputs, None]:
        return (torch.randn(self.batch_size, LATENT, 1, 1), self.images()), None

    def loss(self, output: tuple[Tensor, Tensor], target: None) -> Tensor:
        real, fake = output
        return softplus(-real).mean() + softplus(fake).mean()
