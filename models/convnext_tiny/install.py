"""What convnext_tiny needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/convnext_tiny-983f1562.pth", 114_420_000)
DATASET = IMAGENETTE
