"""CycleGAN (Zhu et al., 2017), with two residual generators: translating unpaired images."""

from torch import Tensor, nn
from torch.nn.functional import l1_loss

from benchsuite.zoo.families.translation import Translation, opposed, patch_discriminator

BLOCKS, CYCLE_WEIGHT = 9, 10


def reflecting(inputs: int, outputs: int, size: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, padding_mode="reflect")


def stage(convolution: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(convolution, nn.InstanceNorm2d(channels), nn.ReLU())


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.change = nn.Sequential(
            stage(reflecting(256, 256, 3), 256), reflecting(256, 256, 3), nn.InstanceNorm2d(256)
        )

    def forward(self, maps: Tensor) -> Tensor:
        output: Tensor = maps + self.change(maps)
        return output


def generator() -> nn.Module:
    return nn.Sequential(
        stage(reflecting(3, 64, 7), 64),
        *(stage(nn.Conv2d(width // 2, width, 3, 2, 1), width) for width in (128, 256)),
        *(Residual() for _ in range(BLOCKS)),
        *(stage(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1), width) for width in (128, 64)),
        reflecting(64, 3, 7),
        nn.Tanh(),
    )


class CycleGAN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generators = nn.ModuleList(generator() for _ in range(2))
        self.discriminators = nn.ModuleList(patch_discriminator(3, nn.InstanceNorm2d) for _ in range(2))

    def forward(self, first: Tensor, second: Tensor) -> list[tuple[Tensor, ...]]:
        """In training, for each direction: the image after a full cycle, and the scores of a real and a fake image."""
        if not self.training:
            return [(self.generators[0](first),)]
        outputs: list[tuple[Tensor, ...]] = []
        for way, (source, real) in enumerate([(first, second), (second, first)]):
            fake, judge = self.generators[way](source), self.discriminators[way]
            outputs.append((self.generators[1 - way](fake), judge(real), judge(opposed(fake))))
        return outputs


class Model(Translation):
    image_side = 128

    def build(self) -> nn.Module:
        return CycleGAN()

    def loss(self, output: list[tuple[Tensor, ...]], target: tuple[Tensor, Tensor]) -> Tensor:
        there, back = (
            CYCLE_WEIGHT * l1_loss(cycled.float(), source) + (on_real - 1).square().mean() + on_fake.square().mean()
            for (cycled, on_real, on_fake), source in zip(output, target, strict=True)
        )
        return there + back
