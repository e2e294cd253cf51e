"""What hf_GPT2_sampling needs installed."""

from benchsuite.zoo.datasets import WIKITEXT_2
from benchsuite.zoo.registry import needs_of

WEIGHTS = needs_of("hf_GPT2").weights
DATASET = WIKITEXT_2
