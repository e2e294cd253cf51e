"""all-MiniLM-L6-v2 (Wang et al., 2020; Reimers and Gurevych, 2019): sentence embeddings."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from transformers import BertConfig, BertModel

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import LanguageModel

SHARPNESS = 20


class SentenceEncoder(nn.Module):
    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert = bert
        bert.pooler.requires_grad_(False)  # The mean of the tokens is used instead.

    def forward(self, tokens: Tensor) -> Tensor:
        return normalize(self.bert(tokens).last_hidden_state.mean(dim=1))


class Model(LanguageModel):
    """In training a sample is two consecutive sentences. A contrastive loss pulls their embeddings together."""

    architecture = BertModel
    config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    unit = "sentences"
    train_length = eval_length = 128
    least_train_batch_size = 2

    @property
    def units_per_sample(self) -> int:
        return 2 if self.test == "train" else 1

    def around(self, network: Any) -> nn.Module:
        return SentenceEncoder(network)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        sentences = self._rows(self.units_per_sample * self.length).view(-1, self.length)
        return (sentences,), torch.arange(self.batch_size)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(SHARPNESS * output[::2] @ output[1::2].T, target)
