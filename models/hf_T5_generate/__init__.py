"""T5-small (Raffel et al., 2019): 256 new tokens from a source of 512. Eval only."""

import torch
from transformers import T5ForConditionalGeneration

from benchsuite.zoo.families.generation import Generator
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import LanguageModel


class Model(Generator, LanguageModel):
    architecture = T5ForConditionalGeneration
    new_tokens = 256

    def make_batch(self) -> tuple[Inputs, None]:
        start = torch.zeros(self.batch_size, 1, dtype=torch.long)
        return (start, self._rows(self.length)), None
