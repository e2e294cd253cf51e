"""What hdemucs needs installed."""

from benchsuite.zoo.datasets import LIBRISPEECH

DATASET = LIBRISPEECH
