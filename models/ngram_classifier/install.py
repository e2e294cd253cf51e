"""What ngram_classifier needs installed."""

from benchsuite.zoo.datasets import WIKITEXT_2

DATASET = WIKITEXT_2
