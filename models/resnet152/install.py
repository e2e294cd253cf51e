"""What resnet152 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/resnet152-f82ba261.pth", 241_670_000)
DATASET = IMAGENETTE
