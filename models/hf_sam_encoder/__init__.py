"""Segment Anything's ViT-B image encoder (Kirillov et al., 2023). Eval only."""

from transformers import SamVisionConfig, SamVisionModel

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel


class Model(TransformersModel, ImageModel):
    architecture = SamVisionModel
    # With the library's default of 1e-10, random weights would produce denormal numbers.
    config = SamVisionConfig(initializer_range=0.02)
    image_side = 1024

    def make_batch(self) -> tuple[Inputs, None]:
        return (self.images(),), None
