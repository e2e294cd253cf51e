"""What conv_tasnet needs installed."""

from benchsuite.zoo.datasets import LIBRISPEECH

DATASET = LIBRISPEECH
