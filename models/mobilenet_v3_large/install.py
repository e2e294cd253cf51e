"""What mobilenet_v3_large needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/mobilenet_v3_large-5c1a4163.pth", 22_132_000)
DATASET = IMAGENETTE
