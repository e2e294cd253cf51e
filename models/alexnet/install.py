"""What alexnet needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/alexnet-owt-7be5be79.pth", 244_409_000)
DATASET = IMAGENETTE
