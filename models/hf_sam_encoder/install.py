"""What hf_sam_encoder needs installed."""

from benchsuite.zoo.datasets import IMAGENETTE

DATASET = IMAGENETTE
