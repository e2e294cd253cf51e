"""What hf_T5 needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import WIKITEXT_2

WEIGHTS = hub(
    "google-t5/t5-small",
    "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    {
        "model.safetensors": ("bd944e5f1b3ad9b70dd9d00010a517059e19265671076b8b0a4a58d9491842bc", 242_043_056),
        "tokenizer.json": ("d2acde0d8d71dd30a711834b07781b9c89feaac33fd332f60507699282740066", 1_389_353),
    },
)
DATASET = WIKITEXT_2
