"""BigBird-base (Zaheer et al., 2020), with block-sparse attention: masked language modelling."""

from typing import Any

from torch import nn
from transformers import BigBirdForMaskedLM

from benchsuite.zoo.transformers import MaskedLanguageModel


class Model(MaskedLanguageModel):
    architecture = BigBirdForMaskedLM
    train_length, eval_length = 1024, 4096
    mask_token_id = 67

    def around(self, network: Any) -> nn.Module:
        network.bert.pooler.requires_grad_(False)  # Nothing reads it.
        return super().around(network)
