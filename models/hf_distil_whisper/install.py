"""What hf_distil_whisper needs installed."""

from benchsuite.zoo.datasets import LIBRISPEECH

DATASET = LIBRISPEECH
