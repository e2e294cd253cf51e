"""The family of word-level text models, which take their tokeniser and vocabulary from torchtext."""

from collections import Counter
from typing import ClassVar

from torch import Tensor
from torchtext.data.utils import get_tokenizer
from torchtext.vocab import Vocab

from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.model import Inputs


class WordLanguageModel(TextModel):
    """Predicts each next word. The module's size depends on `vocabulary_size`, not on the text."""

    unit = "words"
    vocabulary_size: ClassVar[int]
    length: ClassVar[int]

    @property
    def units_per_sample(self) -> float:
        return self.length

    def _encode(self, text: str) -> list[int]:
        words = get_tokenizer("basic_english")(text)
        vocabulary = Vocab(Counter(words), max_size=self.vocabulary_size - 1, specials=["<unk>"])
        return [vocabulary[word] for word in words]

    def make_batch(self) -> tuple[Inputs, Tensor]:
        words = self.token_rows(self.length + 1, self.vocabulary_size, self._encode)
        return (words[:, :-1].contiguous(),), words[:, 1:].contiguous()

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self.token_loss(output, target)
