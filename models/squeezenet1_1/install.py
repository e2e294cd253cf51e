"""What squeezenet1_1 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth", 4_959_000)
DATASET = IMAGENETTE
