"""What swin_t needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/swin_t-704ceda3.pth", 113_445_000)
DATASET = IMAGENETTE
