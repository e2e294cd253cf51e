"""For language models whose training would not fit a small machine with Adam."""

import torch

from benchsuite.zoo.model import LEARNING_RATE
from benchsuite.zoo.transformers import CausalLanguageModel


class LargeLanguageModel(CausalLanguageModel):
    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adafactor(self.module.parameters(), lr=100 * LEARNING_RATE)
