"""What hf_dinov2 needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = hub(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    {
        "model.safetensors": ("ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1", 88_249_960),
    },
)
DATASET = IMAGENETTE
