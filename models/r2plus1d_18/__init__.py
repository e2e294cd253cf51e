"""R(2+1)D-18 (Tran et al., 2017): action recognition in video."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.models.video import r2plus1d_18

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

FRAMES, KINETICS_CLASSES = 16, 400


class Model(ImageModel):
    unit = "clips"
    image_side = 112 + FRAMES
    mean, std = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)

    def build(self) -> nn.Module:
        module: nn.Module = r2plus1d_18()
        return module

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """A clip pans across an image, by one pixel per frame."""
        labels, images = torch.randint(KINETICS_CLASSES, (self.batch_size,)), self.images()
        frames = [images[..., shift : shift - FRAMES, shift : shift - FRAMES] for shift in range(FRAMES)]
        return (torch.stack(frames, dim=2),), labels

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)
