"""A MiniLM cross-encoder for MS MARCO (Reimers and Gurevych, 2019): ranking padded passages for a query."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForSequenceClassification

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import LanguageModel

PASSAGES, QUERY_SHARE = 8, 1 / 16


class Model(LanguageModel):
    """In training, the first passage of each query should get the highest score."""

    architecture = BertForSequenceClassification
    config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536, id2label={0: "score"})
    unit = "passages"
    train_length = eval_length = 256

    @property
    def units_per_sample(self) -> float:
        return PASSAGES

    def make_batch(self) -> tuple[Inputs, Tensor]:
        places, query = torch.arange(self.length), int(QUERY_SHARE * self.length)
        tokens = self._rows(PASSAGES * self.length).view(self.batch_size, PASSAGES, self.length)
        tokens[:, 1:, :query] = tokens[:, :1, :query]
        mask = (places < torch.linspace(self.length, self.length / 4, PASSAGES)[:, None]).repeat(self.batch_size, 1)
        inputs = {
            "input_ids": tokens.flatten(0, 1) * mask,
            "attention_mask": mask.long(),
            "token_type_ids": (mask & (places >= query)).long(),
        }
        return inputs, torch.zeros(self.batch_size, dtype=torch.long)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return cross_entropy(output.logits.view(-1, PASSAGES), target)
