"""wav2vec 2.0 base (Baevski et al., 2020): speech recognition."""

from torch import nn
from torchaudio.models import wav2vec2_base

from benchsuite.zoo.torchaudio import SpeechRecognizer

# The published checkpoint has transformers' names for the same tensors.
PREFIXES = {
    "wav2vec2.feature_extractor.": "feature_extractor.",
    "wav2vec2.feature_projection.": "encoder.feature_projection.",
    "wav2vec2.encoder.": "encoder.transformer.",
    "lm_head.": "aux.",
}


class Model(SpeechRecognizer):
    def build(self) -> nn.Module:
        # Layer drop would skip layers at random, and so change the work from step to step.
        module: nn.Module = wav2vec2_base(aux_num_out=self.characters, encoder_layer_drop=0.0)
        return module

    def rename(self, key: str) -> str:
        return next((new + key.removeprefix(old) for old, new in PREFIXES.items() if key.startswith(old)), key)
