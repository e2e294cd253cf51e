"""What timm_vision_transformer needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = hub(
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "f1bee1cb43e1d1171896ff3bb2a0023e485e4083",
    {
        "model.safetensors": ("79c03c635cdfd798a364a9d8c4e5c0b7255b975ea2c9616046d4f77ab01435aa", 88_216_496),
    },
)
DATASET = IMAGENETTE
