"""Greedy generation of a fixed number of tokens, with a KV cache."""

from inspect import signature
from time import perf_counter_ns
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache, StaticCache

from benchsuite.pytree import leaves
from benchsuite.results.spec import asks_for_cuda_graphs
from benchsuite.zoo.transformers import TransformersModel


class GreedyDecoder(nn.Module):
    """Does not stop at an end-of-text token, so the work does not depend on the weights."""

    def __init__(self, network: Any, new_tokens: int) -> None:
        super().__init__()
        self.network, self.new_tokens = network, new_tokens
        self.first_token_ms: float | None = None
        # A CUDA graph needs a cache with a fixed address and size.
        self.uses_static_cache = False
        self._static_cache: Cache | None = None
        # The name of this argument differs between the supported releases of transformers.
        self._cache_name = "cache" if "cache" in signature(network.forward).parameters else "past_key_values"

    def forward(self, prompt: Tensor, source: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The new tokens, and the logits of the first. An encoder reads `source`, if there is one."""
        started_ns = perf_counter_ns()
        context: dict[str, Any]
        if source is None:
            key, context = "input_ids", {"logits_to_keep": 1}
        else:
            key, context = "decoder_input_ids", {"encoder_outputs": self._encoded(source)}
        first = {key: prompt, **context, "use_cache": True}
        if self.uses_static_cache:
            first[self._cache_name] = self._empty_static_cache(first, prompt.size(1))
        output = self.network(**first)
        first_logits = output.logits[:, -1].clone()  # A CUDA graph's next replay overwrites its outputs.
        tokens = [first_logits.argmax(dim=-1, keepdim=True)]
        tokens[0].cpu()  # The first token counts only when it has reached the CPU.
        self.first_token_ms = (perf_counter_ns() - started_ns) / 1e6
        while len(tokens) < self.new_tokens:
            latest = {key: tokens[-1], self._cache_name: output[self._cache_name]}
            output = self.network(**latest, **context, use_cache=True)
            tokens.append(output.logits[:, -1:].argmax(dim=-1))
        return torch.cat(tokens, dim=1), first_logits

    def _encoded(self, source: Tensor) -> Any:
        encoded = self.network.get_encoder()(source)
        if self.uses_static_cache:  # The decoder's graph replays must not overwrite it.
            encoded.last_hidden_state = encoded.last_hidden_state.clone()
        return encoded

    def _empty_static_cache(self, arguments: dict[str, Any], prompt_length: int) -> Cache:
        if self._static_cache is None:
            config = self.network.config.get_text_config(decoder=True)
            cache: Cache = StaticCache(config, max_cache_len=prompt_length + self.new_tokens)
            if encoded := arguments.get("encoder_outputs"):
                cache = EncoderDecoderCache(cache, StaticCache(config, max_cache_len=encoded[0].size(1)))
            # The first call allocates the cache, which must not happen inside a CUDA graph.
            with torch.compiler.set_stance("force_eager"):
                self.network(**arguments, **{self._cache_name: cache})
            self._static_cache = cache
        self._static_cache.reset()
        return self._static_cache


class Generator(TransformersModel):
    """Eval only. Its inputs are `GreedyDecoder`'s, and its throughput counts the new tokens."""

    unit = "tokens"
    new_tokens: ClassVar[int]

    def around(self, network: Any) -> nn.Module:
        self._decoder = GreedyDecoder(network, int(self.units_per_sample))
        return self._decoder

    @property
    def units_per_sample(self) -> float:
        return self.options.new_tokens or self.new_tokens

    @property
    def prompt_tokens(self) -> int:
        """An encoder's tokens, if it reads text."""
        tokens = (each for each in leaves(self.example_inputs, Tensor) if not each.is_floating_point())
        return max(each.size(1) for each in tokens)

    @property
    def first_token_ms(self) -> float | None:
        return self._decoder.first_token_ms

    def comparable(self, output: tuple[Tensor, Tensor]) -> Tensor:
        """Only the first logits. After one near tie between tokens, two correct runs generate different text."""
        return output[1]

    def _compiled(self, module: nn.Module) -> nn.Module:
        """Compiles the network but not the loop, which torch.compile would unroll."""
        network, options = self._decoder.network, self.options
        graphed = self.device.type == "cuda" and asks_for_cuda_graphs(options)
        self._decoder.uses_static_cache = graphed
        for part in [network, network.get_encoder()] if network.config.is_encoder_decoder else [network]:
            self._backend.compile_in_place(part, options)
        return module
