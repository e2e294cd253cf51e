"""SmolLM2-135M (Allal et al., 2025): 64 new tokens after a prompt of 128. Eval only."""

from typing import Any

from transformers import LlamaForCausalLM

from benchsuite.zoo.families.generation import Generator
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.registry import load_model_by_name
from benchsuite.zoo.transformers import LanguageModel

SmolLM2: Any = load_model_by_name("hf_SmolLM2")


class Model(Generator, LanguageModel):
    architecture = LlamaForCausalLM
    config = SmolLM2.config
    eval_length, new_tokens = 128, 64

    def make_batch(self) -> tuple[Inputs, None]:
        return (self._rows(self.length),), None
