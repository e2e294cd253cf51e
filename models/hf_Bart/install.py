"""What hf_Bart needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import WIKITEXT_2

WEIGHTS = hub(
    "facebook/bart-base",
    "aadd2ab0ae0c8268c7c9693540e9904811f36177",
    {
        "model.safetensors": ("1bd3ac8e5b3ac71c77cf18fbcd8b113e0bfceced94c5cfbbb9a2b4bb4781190b", 557_709_915),
        "tokenizer.json": ("847bbeab6174d66a88898f729d52fa8d355fafe1bea101cf960dd404581df70e", 1_355_863),
    },
)
DATASET = WIKITEXT_2
