"""Reads a checkpoint without running its code, finds the model's weights in it, and loads them."""

from torch import Tensor

StateDict = dict[str, Tensor]
