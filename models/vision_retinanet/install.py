"""What vision_retinanet needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/retinanet_resnet50_fpn_coco-eeacb38b.pth", 136_595_000)
DATASET = IMAGENETTE
