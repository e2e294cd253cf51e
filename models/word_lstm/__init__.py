"""A two-layer word-level LSTM language model (Zaremba et al., 2014, medium)."""

from torch import Tensor, nn

from benchsuite.zoo.torchtext import WordLanguageModel

WIDTH = 650


class WordLSTM(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH)
        self.dropout = nn.Dropout(0.5)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.5, batch_first=True)
        self.decoder = nn.Linear(WIDTH, words)

    def forward(self, words: Tensor) -> Tensor:
        states, _ = self.lstm(self.dropout(self.embedding(words)))
        logits: Tensor = self.decoder(self.dropout(states))
        return logits


class Model(WordLanguageModel):
    vocabulary_size = 33_278  # As in WikiText-2.
    length = 35

    def build(self) -> nn.Module:
        return WordLSTM(self.vocabulary_size)
