"""Reads a state dict from the common file formats, and checks that it fits the model."""

import json
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.errors import UsageError, one_line

StateDict = dict[str, Tensor]


def read_state_dict(path: Path) -> StateDict:
    """Reads a safetensors or torch.save file, which may be a whole training checkpoint. No pickled code is run."""
    if path.is_dir():
        path /= "model.safetensors"
    if path.name.endswith(".safetensors.index.json"):
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return {key: tensor for shard in shards for key, tensor in read_state_dict(path.with_name(shard)).items()}
    load: Callable[[Path], Any] = partial(torch.load, map_location="cpu", weights_only=True)
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file  # Imported late: `ab --python` may have only torch installed.

        load = load_file
    try:
        state = load(path)
    except Exception as error:  # Each format raises its own error types.
        cause = one_line(error).partition(". ")[0]
        raise UsageError(f"--weights: {path} is not a state dict that can be read safely ({cause}).") from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping):
        raise UsageError(f"--weights: {path} contains a {type(state).__name__}, not a state dict.")
    for wrapper in ("_orig_mod.", "module.", "_orig_mod."):
        if all(key.startswith(wrapper) for key in state):
            state = {key.removeprefix(wrapper): value for key, value in state.items()}
    return dict(state)


def check_fit(missing: Collection[str], unexpected: Collection[str] = ()) -> None:
    """Refuses a partial load, because the result would name weights that the model does not have."""
    for keys, problem in ((missing, "missing"), (unexpected, "unknown")):
        if keys:
            raise UsageError(f"The weights do not fit this model: {len(keys)} {problem}, such as {min(keys)}.")


def load_into(module: nn.Module, state: StateDict) -> None:
    versioned: Any = OrderedDict(state)
    # Reading a checkpoint drops its modules' version numbers, and MNASNet refuses to load without its own.
    versioned._metadata = {"": {"version": module._version}}
    try:
        check_fit(*module.load_state_dict(versioned, strict=False))
    except RuntimeError as error:
        raise UsageError(f"The weights do not fit this model: {str(error).splitlines()[-1].strip()}") from None
