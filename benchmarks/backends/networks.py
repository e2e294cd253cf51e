"""The models of these benchmarks, as functions for `benchsuite run` too. Variables of the environment change them.

BREAKS=1 puts a graph break into every block. PLANT=PATH:N adds N rounds of pointwise work to a layer.
"""

import os
from functools import cache

import torch
import torchvision
import transformers

NAMES = ("resnet50", "bert", "gpt2")
BLOCKS = ("Bottleneck", "BertLayer", "GPT2Block")
TOKENS = 128


@cache
def _breaking(kind):
    """For a block's first layer, so that the block is in several graphs."""

    def forward(self, *args, **kwargs):
        output = kind.forward(self, *args, **kwargs)
        torch._dynamo.graph_break()
        return output

    return type(kind.__name__, (kind,), {"forward": forward})


def _slowed(kind, rounds):
    def forward(self, *args, **kwargs):
        output = extra = kind.forward(self, *args, **kwargs)
        for _ in range(rounds):
            extra = extra.sin()
        return output + 1e-9 * extra

    return type(kind.__name__, (kind,), {"forward": forward})


def changed(module, *, breaks=False, plant=""):
    for block in [each for each in module.modules() if type(each).__name__ in BLOCKS] * breaks:
        first = next(block.children())
        first.__class__ = _breaking(type(first))
    if plant:
        path, _, rounds = plant.partition(":")
        layer = module.get_submodule(path)
        layer.__class__ = _slowed(type(layer), int(rounds))
    return module


def _made(module, inputs):
    return changed(module, breaks="BREAKS" in os.environ, plant=os.environ.get("PLANT", "")), inputs


def resnet50(batch_size):
    return _made(torchvision.models.resnet50(), torch.randn(batch_size, 3, 224, 224))


def bert(batch_size):
    network = transformers.BertForMaskedLM(transformers.BertConfig())
    return _made(network, torch.randint(30_000, (batch_size, TOKENS)))


def gpt2(batch_size):
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return _made(network, torch.randint(50_000, (batch_size, TOKENS)))
