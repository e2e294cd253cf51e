"""What hf_SmolLM2_lora needs installed."""

from benchsuite.zoo.datasets import WIKITEXT_2
from benchsuite.zoo.registry import needs_of

WEIGHTS = needs_of("hf_SmolLM2").weights
DATASET = WIKITEXT_2
