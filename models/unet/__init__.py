"""U-Net (Ronneberger et al., 2015), with batch norm and padding: segmentation at full resolution."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

WIDTHS, CLASSES = (64, 128, 256, 512, 1024), 2


def twice(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (inputs, outputs):
        layers.extend([nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()])
    return layers


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = twice(3, WIDTHS[0]), nn.Conv2d(WIDTHS[0], CLASSES, 1)
        self.down = nn.ModuleList(twice(*pair).insert(0, nn.MaxPool2d(2)) for pair in pairwise(WIDTHS))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in pairwise(WIDTHS[::-1]))
        self.up = nn.ModuleList(twice(*pair) for pair in pairwise(WIDTHS[::-1]))

    def forward(self, images: Tensor) -> Tensor:
        skips = [self.stem(images)]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        maps = skips.pop()
        for grow, layer in zip(self.grow, self.up, strict=True):
            maps = layer(torch.cat([skips.pop(), grow(maps)], dim=1))
        logits: Tensor = self.head(maps)
        return logits


class Model(ImageModel):
    image_side = 256

    def build(self) -> nn.Module:
        return UNet()

    def make_batch(self) -> tuple[Inputs, Tensor]:
        return (self.images(),), torch.randint(CLASSES, (self.batch_size, self.image_side, self.image_side))

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)
