"""Makes batches of tokens from text."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchsuite.errors import UsageError
from benchsuite.zoo.loading.sources import find
from benchsuite.zoo.model import Model

# Read at most this many characters for each token that is needed, however large the file is.
CHARACTERS_PER_TOKEN = 32


def read_text(path: Path, characters: int) -> str:
    """The start of a file, or of the files in a folder. Consecutive white space becomes one space."""
    text = ""
    for file in filter(Path.is_file, find(path, "text")):
        try:
            with file.open(encoding="utf-8-sig") as lines:
                while len(text) < characters and (chunk := lines.read(2**20)):
                    if "\0" in chunk:
                        raise UnicodeError
                    text += chunk
        except UnicodeError:
            raise UsageError(f"--data: {file} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            raise UsageError(f"--data: {file} cannot be read: {error.strerror}.") from None
        if len(text) >= characters:
            break
        text += " "
    return " ".join(text.split())[:characters]


class TextModel(Model):
    def _check_options(self) -> None:
        """A model whose class has a number `length` gets `seq_len` in its place."""
        if isinstance(getattr(type(self), "length", None), int) and self.options.seq_len:
            self.takes_seq_len, vars(self)["length"] = True, self.options.seq_len
        super()._check_options()

    def token_rows(self, length: int, vocabulary_size: int, encode: Callable[[str], list[int]]) -> Tensor:
        """A batch of consecutive sequences of `length` tokens. A text that is too short is repeated."""
        needed = self.batch_size * length
        if self.data.path is None:
            return torch.randint(vocabulary_size, (self.batch_size, length))
        tokens = encode(read_text(self.data.path, CHARACTERS_PER_TOKEN * needed))
        if not tokens:
            raise UsageError(f"--data: {self.data.path} contains no text.")
        if len(tokens) < needed:
            self.warnings.append(f"{self.data.path} gave {len(tokens)} tokens, repeated to fill a batch of {needed}.")
        return torch.tensor(tokens)[torch.arange(needed) % len(tokens)].view(self.batch_size, length)

    @staticmethod
    def token_loss(logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, 1), target.flatten())
