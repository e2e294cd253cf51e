"""What r2plus1d_18 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/r2plus1d_18-91a641e6.pth", 126_163_000)
DATASET = IMAGENETTE
