"""What mobilenet_v2 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/mobilenet_v2-7ebf99e0.pth", 14_259_000)
DATASET = IMAGENETTE
