"""What hf_DistilBert needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import WIKITEXT_2

WEIGHTS = hub(
    "distilbert/distilbert-base-uncased",
    "12040accade4e8a0f71eabdb258fecc2e7e948be",
    {
        "model.safetensors": ("5e3f1108e3cb34ee048634875d8482665b65ac713291a7e32396fb18f6ff0063", 267_954_768),
        "tokenizer.json": ("ce64fce797c24f68df90b40a3f74f579b336a493db14bd583fd520ea0d8c9a98", 466_062),
    },
)
DATASET = WIKITEXT_2
