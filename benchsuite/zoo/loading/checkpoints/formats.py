"""Reads what a checkpoint's file or folder holds, in any of the formats that PyTorch's users save."""

import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tarfile import is_tarfile
from typing import IO, Any

import torch
from torch import Tensor

from benchsuite.errors import UsageError, one_line
from benchsuite.zoo.loading.checkpoints.contents import some_of
from benchsuite.zoo.loading.checkpoints.pickles import read_archive, read_pickle

# The files that stand for a whole folder, in transformers' order. The last is torch.distributed.checkpoint's.
MAIN_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    ".metadata",
)
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
_ZIP, _PICKLE, _GIT_LFS = b"PK\3\4", b"\x80", b"version https://git-lfs"


def read_checkpoint(path: Path) -> Any:
    with _naming(path):
        if path.is_dir():
            return _read_folder(path)
        if path.name.endswith(".index.json"):
            return _read_index(path)
        return _read_distributed(path) if path.name == ".metadata" else _read_file(path)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except OSError as error:
        raise UsageError(f"--weights: {path} cannot be read: {error.strerror or error}.") from None
    except Exception as error:  # Each format raises its own error types.
        cause = one_line(error).partition(". ")[0]
        raise UsageError(f"--weights: {path} cannot be read. It may be damaged or cut short ({cause}).") from None


def _read_file(path: Path) -> Any:
    """The content decides the format, because people give these files any name."""
    if not path.is_file():
        raise UsageError(f"--weights: there is no file {path}.")
    with _naming(path), path.open("rb") as file:
        start = file.read(len(_GIT_LFS))
        if start[4:9] == b"\0\0\0\0{":
            from safetensors.torch import load, load_file  # Imported late: `ab --python` may have only torch.

            is_utf8 = not re.search("[\ud800-\udfff]", str(path))  # safetensors opens no other name.
            return load_file(path) if is_utf8 else load(path.read_bytes())
        if start == _GIT_LFS:
            raise UsageError(f"--weights: {path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if not start.startswith((_ZIP, _PICKLE)):
            if is_tarfile(path):
                raise UsageError(f"--weights: {path} is a tar archive. Unpack it, or save it again with today's torch.")
            what = f"starts with {start!r}" if start else "is empty"
            raise UsageError(f"--weights: {path} is not from safetensors or torch.save. It {what}.")
        return _read_saved(file)


def _read_saved(file: IO[bytes]) -> Any:
    """torch's own safe reader knows more kinds of tensor, but it stops at the first class that it does not know."""
    file.seek(0)
    is_zip = file.read(len(_ZIP)) == _ZIP
    file.seek(0)
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    return read_archive(file) if is_zip else read_pickle(file)


def _read_folder(folder: Path) -> Any:
    names = sorted(file.name for file in folder.iterdir())
    if main := next((name for name in MAIN_FILES if name in names), None):
        return read_checkpoint(folder / main)
    indexes = [name for name in names if name.endswith(".index.json") and not name.startswith(".")]
    files = [name for name in names if name.lower().endswith(SUFFIXES) and not name.startswith(".")]
    if len(indexes or files) == 1:
        return read_checkpoint(folder / (indexes or files)[0])
    if not files:
        raise UsageError(f"--weights: {folder} has no {', '.join(SUFFIXES)} file. It has {some_of(names)}.")
    shards = list(filter(_SHARD_NUMBER.search, files)) or files
    if len({_SHARD_NUMBER.sub("", name) for name in shards}) == 1 or all(".safetensors" in name for name in shards):
        merged: dict[str, Any] = {}
        for name in shards:
            shard = _read_file(folder / name)
            if not isinstance(shard, Mapping) or merged.keys() & shard.keys():
                break
            merged |= shard
        else:
            return merged
    raise UsageError(f"--weights: {folder} has several checkpoints: {some_of(files)}. Name one of them.")


def _read_index(index: Path) -> dict[str, Any]:
    shard_of = json.loads(index.read_bytes())["weight_map"]
    merged: dict[str, Any] = {}
    for name in sorted(set(shard_of.values())):
        shard = _read_file(index.with_name(name))
        merged |= {key: tensor for key, tensor in shard.items() if key not in merged or shard_of.get(key) == name}
    return merged


def _read_distributed(metadata_file: Path) -> dict[str, Tensor]:
    """Joins the chunks of torch.distributed.checkpoint, whose own reader would run any code in the metadata."""
    metadata = _read_file(metadata_file).state
    stored = {
        (index.state["fqn"], index.state.get("offset")): at.state for index, at in metadata["storage_data"].items()
    }
    tensors: dict[str, Tensor] = {}
    for key, about in metadata["state_dict_metadata"].items():
        if not about.name.endswith(".TensorStorageMetadata"):
            continue
        dtype = about.state["properties"].state[0]
        tensors[key] = torch.empty(about.state["size"], dtype=dtype)
        filled = torch.zeros_like(tensors[key], dtype=torch.bool)
        for chunk in about.state["chunks"]:
            starts, sizes = chunk.state["offsets"], chunk.state["sizes"]
            if 0 in sizes:
                continue
            at = stored[key, starts]
            path = metadata_file.with_name(at["relative_path"])
            region = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
            with _naming(path), path.open("rb") as file:
                file.seek(at["offset"])
                tensors[key][region] = _read_saved(io.BytesIO(file.read(at["length"]))).detach()
            filled[region] = True
        if not filled.all():
            raise UsageError(f"--weights: {metadata_file.parent} holds only a part of {key}.")
    return tensors
