"""What resnet18 needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = hub(
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    {
        "model.safetensors": ("80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612", 46_807_446),
    },
)
DATASET = IMAGENETTE
