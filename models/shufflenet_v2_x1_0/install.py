"""What shufflenet_v2_x1_0 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/shufflenetv2_x1-5666bf0f80.pth", 9_218_000)
DATASET = IMAGENETTE
