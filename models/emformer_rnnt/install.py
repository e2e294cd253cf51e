"""What emformer_rnnt needs installed."""

from benchsuite.zoo.datasets import LIBRISPEECH

DATASET = LIBRISPEECH
