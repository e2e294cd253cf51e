"""A bag of hashed words and bigrams after fastText (Joulin et al., 2016): text classification."""

from zlib import crc32

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchtext.data.utils import get_tokenizer, ngrams_iterator

from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.model import Inputs

BUCKETS, WIDTH, CLASSES = 1_000_000, 32, 4
NGRAMS = 128


def hashed_ngrams(text: str) -> list[int]:
    """Each word, and then the bigram that it begins."""
    words = get_tokenizer("basic_english")(text)
    grams = list(ngrams_iterator(words, 2))
    pairs = zip(grams[: len(words)], grams[len(words) :], strict=False)
    return [crc32(gram.encode()) % BUCKETS for pair in pairs for gram in pair]


class Model(TextModel):
    unit = "documents"

    def build(self) -> nn.Module:
        bag = nn.EmbeddingBag(BUCKETS, WIDTH, sparse=True)
        nn.init.uniform_(bag.weight, -1 / WIDTH, 1 / WIDTH)
        return nn.Sequential(bag, nn.Linear(WIDTH, CLASSES))

    def make_batch(self) -> tuple[Inputs, Tensor]:
        labels = torch.randint(CLASSES, (self.batch_size,))
        return (self.token_rows(NGRAMS, BUCKETS, hashed_ngrams),), labels

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Sparse SGD updates only the embedding rows that the batch used."""
        return torch.optim.SGD(self.module.parameters(), lr=1e-2)
