"""Depth Anything small (Yang et al., 2024): a depth for each pixel. Eval only."""

from transformers import DepthAnythingForDepthEstimation

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel


class Model(TransformersModel, ImageModel):
    architecture = DepthAnythingForDepthEstimation
    image_side = 518

    def make_batch(self) -> tuple[Inputs, None]:
        return {"pixel_values": self.images()}, None
