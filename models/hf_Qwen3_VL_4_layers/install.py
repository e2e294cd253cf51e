"""What hf_Qwen3_VL_4_layers needs installed."""

from benchsuite.zoo.datasets import IMAGENETTE

DATASET = IMAGENETTE
