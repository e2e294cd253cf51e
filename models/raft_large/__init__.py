"""RAFT (Teed and Deng, 2020): optical flow in 12 refinements."""

import torch
from torch import Tensor, nn
from torchvision.models.optical_flow import raft_large

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

RIGHT, DOWN = 5, 3
DISCOUNT = 0.8


class Model(ImageModel):
    unit = "frame pairs"
    image_side = 256
    mean = std = (0.5, 0.5, 0.5)

    def build(self) -> nn.Module:
        if self.options.precision in ("fp16", "bf16"):
            raise NotImplementedError("torchvision's RAFT keeps its coordinates in fp32. Use --precision amp.")
        module: nn.Module = raft_large()
        return module

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """The second frame is a shifted copy of the first."""
        first = self.images()
        return (first, first.roll((DOWN, RIGHT), dims=(2, 3))), torch.tensor([RIGHT, DOWN]).view(2, 1, 1)

    def loss(self, output: list[Tensor], target: Tensor) -> Tensor:
        errors = [DISCOUNT**age * (flow - target).abs().mean() for age, flow in enumerate(reversed(output))]
        return torch.stack(errors).sum()
