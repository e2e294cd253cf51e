"""What hf_Whisper needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import LIBRISPEECH

WEIGHTS = hub(
    "openai/whisper-tiny",
    "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    {
        "model.safetensors": ("7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395", 151_061_672),
    },
)
DATASET = LIBRISPEECH
