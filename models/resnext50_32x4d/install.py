"""What resnext50_32x4d needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/resnext50_32x4d-1a0047aa.pth", 100_488_000)
DATASET = IMAGENETTE
