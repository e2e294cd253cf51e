"""What hf_SmolLM2 needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import WIKITEXT_2

WEIGHTS = hub(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    {
        "model.safetensors": ("5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c", 269_060_552),
        "tokenizer.json": ("9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c", 2_104_556),
    },
)
DATASET = WIKITEXT_2
