"""Whisper tiny (Radford et al., 2022): 64 new tokens of a transcript. Eval only."""

from typing import Any

import torch

from benchsuite.zoo.families.generation import Generator
from benchsuite.zoo.families.whisper import Whisper
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.registry import load_model_by_name

Tiny: Any = load_model_by_name("hf_Whisper")
# Start, English, transcribe, no timestamps.
PROMPT = (50_258, 50_259, 50_359, 50_363)


class Model(Generator, Whisper):
    config = Tiny.config
    new_tokens = 64

    def make_batch(self) -> tuple[Inputs, None]:
        return (torch.tensor([PROMPT] * self.batch_size), self.mels()), None
