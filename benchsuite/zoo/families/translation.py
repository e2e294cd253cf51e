"""What the image-to-image GANs have in common. One backward pass updates all their networks."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs


def patch_discriminator(channels: int, norm: Callable[[int], nn.Module]) -> nn.Module:
    """Judges each 70 px patch (Isola et al., 2016)."""
    layers = nn.Sequential(nn.Conv2d(channels, 64, 4, 2, 1), nn.LeakyReLU(0.2))
    for (inputs, outputs), stride in zip(pairwise((64, 128, 256, 512)), (2, 2, 1), strict=True):
        convolution = nn.Conv2d(inputs, outputs, 4, stride, 1, bias=norm is not nn.BatchNorm2d)
        layers.extend([convolution, norm(outputs), nn.LeakyReLU(0.2)])
    return layers.append(nn.Conv2d(512, 1, 4, 1, 1))


def opposed(fake: Tensor) -> Tensor:
    """The same values, with the gradient's sign reversed. So the generator maximises the discriminator's loss."""
    return 2 * fake.detach() - fake


class Translation(ImageModel):
    """The module takes a source image and a wanted image. In eval, only one generator runs."""

    mean = std = (0.5, 0.5, 0.5)

    def make_batch(self) -> tuple[Inputs, tuple[Tensor, Tensor]]:
        source = self.images()
        images = source, source.flip(1, 3)
        return images, images
