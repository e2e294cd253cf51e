"""GPT-2 sampling 32 new tokens for a batch of padded prompts, with transformers' generate. Eval only."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2LMHeadModel

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import LanguageModel


class Sampler(nn.Module):
    def __init__(self, network: Any, new_tokens: int) -> None:
        super().__init__()
        self.network = network
        self.settings = {"do_sample": True, "top_k": 50, "top_p": 0.9, "use_cache": True}
        self.settings |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

    def forward(self, prompts: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and the logits of the first new one."""
        output = self.network.generate(
            prompts,
            attention_mask=mask,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
            **self.settings,
        )
        return output.sequences, output.logits[0]


class Model(LanguageModel):
    architecture = GPT2LMHeadModel
    eval_length, new_tokens = 64, 32

    @property
    def units_per_sample(self) -> float:
        return self.options.new_tokens or self.new_tokens

    def around(self, network: Any) -> nn.Module:
        self._network = network
        return Sampler(network, int(self.units_per_sample))

    def make_batch(self) -> tuple[Inputs, None]:
        """The padding is on the left, and takes from none to three quarters of a row."""
        padding = torch.linspace(0, 0.75 * self.length, self.batch_size).long()
        return (self._rows(self.length), (torch.arange(self.length) >= padding[:, None]).long()), None

    def comparable(self, output: tuple[Tensor, Tensor]) -> Tensor:
        return output[1]

    def _compiled(self, module: nn.Module) -> nn.Module:
        """Compiles the network but not the loop."""
        self._backend.compile_in_place(self._network, self.options)
        return module
