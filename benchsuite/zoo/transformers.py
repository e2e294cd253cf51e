"""The families of transformers' models."""

from copy import deepcopy
from typing import Any, ClassVar

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from benchsuite.errors import one_line
from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.loading.checkpoints import StateDict
from benchsuite.zoo.loading.checkpoints.fit import (
    DoesNotFit,
    Layout,
    check_fit,
    check_loaded,
    check_not_quantized,
    size_mismatch,
)
from benchsuite.zoo.loading.checkpoints.formats import some_of
from benchsuite.zoo.model import Inputs, Model

MASKED_SHARE = 0.15
IGNORED = -100


class TransformersModel(Model):
    """Set `architecture` to a model class. Set `config` too, unless you want that class's default config."""

    architecture: ClassVar[type[PreTrainedModel]]
    config: ClassVar[PreTrainedConfig | None] = None

    def _config(self) -> Any:
        config_class: Any = self.architecture.config_class
        config: Any = deepcopy(self.config) or config_class()
        config.use_cache = False
        return config

    def around(self, network: Any) -> nn.Module:
        """The module that a step calls. Override this to wrap the library's model."""
        assert isinstance(network, nn.Module)
        return network

    def build(self) -> nn.Module:
        return self.around(self.architecture(self._config()))

    def _build_for_keys(self) -> nn.Module:
        with torch.device("meta"):
            return self.architecture(self._config())

    def build_from(self, state: StateDict) -> nn.Module:
        """Uses `from_pretrained`, which handles old checkpoint keys and tied weights."""
        state = self._renamed(state)
        check_not_quantized(state)
        is_custom = self.weights.kind == "custom"
        if is_custom:
            Layout(self._build_for_keys()).check_tensors(state)
        try:
            loaded: Any = self.architecture.from_pretrained(
                None,
                config=self._config(),
                state_dict={key: value for key, value in state.items() if isinstance(value, Tensor)},
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, with their names.
            )
        except (RuntimeError, ValueError) as error:
            raise DoesNotFit(f"transformers refused them ({one_line(error)})") from None
        module: nn.Module = loaded[0]
        check_fit(loaded[1]["missing_keys"])
        if mismatched := loaded[1]["mismatched_keys"]:
            raise size_mismatch(*min(mismatched))
        if is_custom:
            check_loaded(module, state)
            if unused := sorted(loaded[1]["unexpected_keys"]):
                self.warnings.append(f"The model does not use these weights of the checkpoint: {some_of(unused)}.")
        # The parameters are still memory-mapped and may be unaligned. Copy them into memory that torch allocates.
        for parameter in module.parameters():
            parameter.data = parameter.data.clone()
        return self.around(module)


class LanguageModel(TransformersModel, TextModel):
    """The lengths are in tokens."""

    unit = "tokens"
    train_length: ClassVar[int] = 512
    eval_length: ClassVar[int] = 512
    takes_seq_len = True

    @property
    def length(self) -> int:
        return self.options.seq_len or (self.train_length if self.test == "train" else self.eval_length)

    def _check_options(self) -> None:
        super()._check_options()
        if self.options.seq_len or self.options.new_tokens:
            config = self._config()
            most = getattr(config, "max_position_embeddings", None)
            new_tokens = 0 if config.is_encoder_decoder else self.options.new_tokens or getattr(self, "new_tokens", 0)
            if most and 0 < most < self.length + new_tokens:
                raise NotImplementedError(
                    f"{self.name} takes at most {most:,} tokens, not {self.length + new_tokens:,}."
                )

    @property
    def units_per_sample(self) -> float:
        return self.length

    def _rows(self, length: int) -> Tensor:
        def encode(text: str) -> list[int]:
            tokenizer = Tokenizer.from_file(str(self.needs.tokenizer))
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return list(tokenizer.encode(text, add_special_tokens=False).ids)

        return self.token_rows(length, self._config().vocab_size, encode)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return self.token_loss(output.logits, target)


class MaskedLanguageModel(LanguageModel):
    """Replaces 15% of the tokens with `mask_token_id`, and predicts them."""

    mask_token_id: ClassVar[int]

    def make_batch(self) -> tuple[Inputs, Tensor]:
        masked = torch.rand(self.batch_size, self.length).argsort(dim=1) < MASKED_SHARE * self.length
        tokens = self._rows(self.length)
        return {"input_ids": tokens.masked_fill(masked, self.mask_token_id)}, tokens.masked_fill(~masked, IGNORED)


class CausalLanguageModel(LanguageModel):
    """Predicts each next token."""

    def make_batch(self) -> tuple[Inputs, Tensor]:
        tokens = self._rows(self.length + 1)
        return {"input_ids": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


class SequenceToSequenceModel(LanguageModel):
    """Reads a passage and predicts the next passage of the same length. Throughput counts the predicted tokens."""

    start_token_id: ClassVar[int]

    def make_batch(self) -> tuple[Inputs, Tensor]:
        source, target = (half.contiguous() for half in self._rows(2 * self.length).chunk(2, dim=1))
        return {"input_ids": source, "decoder_input_ids": shifted(target, self.start_token_id)}, target


def shifted(target: Tensor, start_token_id: int) -> Tensor:
    """The decoder's input in training: `target` shifted right by one token."""
    return torch.cat([torch.full_like(target[:, :1], start_token_id), target[:, :-1]], dim=1)
