"""What timm_nfnet needs installed."""

from benchsuite.zoo.datasets import IMAGENETTE

DATASET = IMAGENETTE
