"""What hf_Albert needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import WIKITEXT_2

WEIGHTS = hub(
    "albert/albert-base-v2",
    "8e2f239c5f8a2c0f253781ca60135db913e5c80c",
    {
        "model.safetensors": ("d24c30ec641e40087eed68adf958afe2dab0432790ec3ffa88b31ce773ae33eb", 47_372_894),
        "tokenizer.json": ("6e2aa3d5ca4c6841bc36a5028179cb4d63c129931fa18fce38fdb38cec4d2ac3", 1_312_669),
    },
)
DATASET = WIKITEXT_2
