"""What timm_regnet needs installed."""

from benchsuite.zoo.datasets import IMAGENETTE

DATASET = IMAGENETTE
