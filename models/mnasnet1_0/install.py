"""What mnasnet1_0 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/mnasnet1.0_top1_73.512-f206786ef8.pth", 17_737_000)
DATASET = IMAGENETTE
