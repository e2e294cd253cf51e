"""What timm_efficientnet needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = hub(
    "timm/efficientnet_b0.ra_in1k",
    "6a1ac9c23c7ac17782cb55b33ca520e122705458",
    {
        "model.safetensors": ("d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd", 21_355_344),
    },
)
DATASET = IMAGENETTE
