"""What densenet121 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/densenet121-a639ec97.pth", 32_343_000)
DATASET = IMAGENETTE
