"""What wav2vec2 needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import LIBRISPEECH

WEIGHTS = hub(
    "facebook/wav2vec2-base-960h",
    "22aad52d435eb6dbaf354bdad9b0da84ce7d6156",
    {
        "model.safetensors": ("8aa76ab2243c81747a1f832954586bc566090c83a0ac167df6f31f0fa917d74a", 377_607_901),
    },
)
DATASET = LIBRISPEECH
