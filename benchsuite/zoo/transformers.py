"""The families of transformers' language models."""

from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel

from benchsuite.zoo.checkpoints import StateDict, check_fit
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.text import TextModel

MASKED_SHARE = 0.15
IGNORED = -100


class _LanguageModel(TextModel):
    """Set `architecture` to a model class, and the lengths in tokens. The config is that class's default one."""

    architecture: ClassVar[type[PreTrainedModel]]
    train_length: ClassVar[int] = 512
    eval_length: ClassVar[int] = 512

    @property
    def length(self) -> int:
        return self.train_length if self.test == "train" else self.eval_length

    def _config(self) -> Any:
        config_class: Any = self.architecture.config_class
        return config_class(use_cache=False)

    def build(self) -> nn.Module:
        return self.architecture(self._config())

    def build_from(self, state: StateDict) -> nn.Module:
        """The library knows the older names in published checkpoints, and which weights are tied."""
        loaded: Any = self.architecture.from_pretrained(
            None, config=self._config(), state_dict=state, dtype=torch.float32, output_loading_info=True
        )
        module: nn.Module = loaded[0]
        check_fit(loaded[1]["missing_keys"])
        # They still lie in the mapped file, at any alignment; a model in use has them in torch's own memory.
        for parameter in module.parameters():
            parameter.data = parameter.data.clone()
        return module

    def _rows(self, length: int) -> Tensor:
        def encode(text: str) -> list[int]:
            tokenizer = Tokenizer.from_file(str(self.needs.tokenizer))
            tokenizer.no_truncation()
            return list(tokenizer.encode(text, add_special_tokens=False).ids)

        return self.token_rows(length, self._config().vocab_size, encode)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return self.token_loss(output.logits, target)


class MaskedLanguageModel(_LanguageModel):
    """Restores 15% of the tokens, which `mask_token_id` replaces."""

    mask_token_id: ClassVar[int]

    def make_batch(self) -> tuple[Inputs, Tensor]:
        masked = torch.rand(self.batch_size, self.length).argsort(dim=1) < MASKED_SHARE * self.length
        tokens = self._rows(self.length)
        return {"input_ids": tokens.masked_fill(masked, self.mask_token_id)}, tokens.masked_fill(~masked, IGNORED)


class CausalLanguageModel(_LanguageModel):
    """Predicts each next token."""

    def make_batch(self) -> tuple[Inputs, Tensor]:
        tokens = self._rows(self.length + 1)
        return {"input_ids": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


class SequenceToSequenceModel(_LanguageModel):
    """Reads a passage, and predicts the passage of the same length that follows it."""

    start_token_id: ClassVar[int]

    def make_batch(self) -> tuple[Inputs, Tensor]:
        source, target = (half.contiguous() for half in self._rows(2 * self.length).chunk(2, dim=1))
        shifted = target.roll(1, dims=1)
        shifted[:, 0] = self.start_token_id
        return {"input_ids": source, "decoder_input_ids": shifted}, target
