"""SmolLM2-135M reading a long prompt into its KV cache, with only the last token's logits. Eval only."""

from typing import Any

from transformers import LlamaForCausalLM

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.registry import load_model_by_name
from benchsuite.zoo.transformers import LanguageModel

SmolLM2: Any = load_model_by_name("hf_SmolLM2")


class Model(LanguageModel):
    architecture = LlamaForCausalLM
    config = SmolLM2.config
    eval_length = 4096

    def make_batch(self) -> tuple[Inputs, None]:
        return {"input_ids": self._rows(self.length), "use_cache": True, "logits_to_keep": 1}, None
