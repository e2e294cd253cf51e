"""What hf_MiniLM needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import WIKITEXT_2

WEIGHTS = hub(
    "sentence-transformers/all-MiniLM-L6-v2",
    "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    {
        "model.safetensors": ("53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db", 90_868_376),
        "tokenizer.json": ("be50c3628f2bf5bb5e3a7f17b1f74611b2561a3a27eeab05e5aa30f411572037", 466_247),
    },
)
DATASET = WIKITEXT_2
