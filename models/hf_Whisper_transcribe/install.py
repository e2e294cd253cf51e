"""What hf_Whisper_transcribe needs installed."""

from benchsuite.zoo.datasets import LIBRISPEECH
from benchsuite.zoo.registry import needs_of

WEIGHTS = needs_of("hf_Whisper").weights
DATASET = LIBRISPEECH
