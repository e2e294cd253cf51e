"""What timm_vision_transformer_large needs installed."""

from benchsuite.zoo.datasets import IMAGENETTE

DATASET = IMAGENETTE
