"""What vgg16 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/vgg16-397923af.pth", 553_434_000)
DATASET = IMAGENETTE
