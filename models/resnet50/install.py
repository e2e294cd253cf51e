"""What resnet50 needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = hub(
    "timm/resnet50.a1_in1k",
    "767268603ca0cb0bfe326fa87277f19c419566ef",
    {
        "model.safetensors": ("773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb", 102_469_840),
    },
)
DATASET = IMAGENETTE
