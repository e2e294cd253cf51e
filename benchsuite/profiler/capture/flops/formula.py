"""What all FLOP formulas share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# An operator's arguments, both by name and by position. The key "operator" gives its name.
Arguments = dict[str | int, Any]
# Takes the arguments and the output. It returns 2 for each multiply-add, or None if that cannot be known.
Formula = Callable[[Arguments, Any], int | None]


def table(namespace: str, formulas: dict[str, Formula]) -> dict[str, Formula]:
    """Each key of `formulas` is a list of operators, with spaces between them."""
    return {f"{namespace}::{name}": formula for names, formula in formulas.items() for name in names.split()}


def read_values(tensor: Tensor) -> list[int] | None:
    """Offsets or lengths. This waits for the device. None if the values cannot be read."""
    if tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    return tensor.tolist()
