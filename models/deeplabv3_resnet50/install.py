"""What deeplabv3_resnet50 needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/deeplabv3_resnet50_coco-cd0a2569.pth", 168_312_000)
DATASET = IMAGENETTE
