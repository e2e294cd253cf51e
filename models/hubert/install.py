"""What hubert needs installed."""

from benchsuite.zoo.datasets import LIBRISPEECH

DATASET = LIBRISPEECH
