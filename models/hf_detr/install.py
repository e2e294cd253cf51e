"""What hf_detr needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = hub(
    "facebook/detr-resnet-50",
    "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    {
        "model.safetensors": ("830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81", 166_587_896),
    },
)
DATASET = IMAGENETTE
