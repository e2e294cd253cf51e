"""What timm_mixer needs installed."""

from benchsuite.zoo.datasets import IMAGENETTE

DATASET = IMAGENETTE
