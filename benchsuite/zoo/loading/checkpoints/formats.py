"""Reads what a checkpoint's file or folder holds, in any of the formats that PyTorch's users save.

No code in a file is run. `torch.load(weights_only=True)` reads what it can, and `_Unpickler` the rest, without
importing or calling anything that a pickle names. torch's `safe_globals` cannot take its place: that reads no plain
pickle, TorchScript archive or metadata of torch.distributed.checkpoint, no newer protocol, and no subclass of dict.
"""

import io
import json
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tarfile import is_tarfile
from typing import IO, Any, Self
from zipfile import ZipFile

import torch
from torch import Tensor

from benchsuite.errors import UsageError, one_line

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
# An error is cut to 400 characters, and may have two lists.
LIST_CHARACTERS = 90
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128, "QInt32": torch.int32,
}  # fmt: skip


def some_of(names: Collection[str]) -> str:
    """As many names as fit in a message."""
    shown: list[str] = []
    for name in names:
        if shown and len(", ".join([*shown, name])) > LIST_CHARACTERS:
            return f"{', '.join(shown)} and {len(names) - len(shown)} more"
        shown.append(name)
    return ", ".join(shown) or "nothing"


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
    return _read_archive(file) if is_zip else _read_pickle(file)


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


class Unknown:
    """Stands in for any other class or function. It only keeps what the pickle gives it."""

    name = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **_keywords: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.entries, self.state = arguments, {}, None
        return self

    def __call__(self, *arguments: Any) -> Self:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


def is_tensor(value: Any) -> bool:
    """Also true for a kind of tensor whose values could not be read, such as a DTensor."""
    return isinstance(value, Tensor) or (isinstance(value, Unknown) and value.name.startswith("torch._utils._rebuild"))


@dataclass(frozen=True)
class _Storage:
    data: bytearray
    dtype: torch.dtype


def _tensor_v3(storage: _Storage, offset: int, size: Any, stride: Any, *rest: Any) -> Tensor:
    _requires_grad, _hooks, dtype, *flags = rest
    flat = torch.frombuffer(storage.data, dtype=dtype) if storage.data else torch.empty(0, dtype=dtype)
    tensor = flat.as_strided(size, stride, offset)
    if flags and flags[0] and flags[0].get("neg"):
        raise pickle.UnpicklingError("a tensor is a negative view")
    return tensor.conj() if flags and flags[0] and flags[0].get("conj") else tensor


def _tensor_v2(storage: _Storage, offset: int, size: Any, stride: Any, *rest: Any) -> Tensor:
    return _tensor_v3(storage, offset, size, stride, False, None, storage.dtype, *rest[2:])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type": lambda make, _subclass, arguments, _state: make(*arguments),
    "torch._tensor._rebuild_from_type_v2": lambda make, _subclass, arguments, _state: make(*arguments),
    "torch.storage._load_from_bytes": lambda data: _read_pickle(io.BytesIO(data)),
    "torch.Size": tuple,
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),  # How protocol 2 writes bytes.
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read: Callable[[str, int], bytearray]) -> None:
        super().__init__(file, encoding="latin-1")
        self._read = read
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a new object or an immutable one, because a pickle can set attributes on it.
        if function := _FUNCTIONS.get(f"{module}.{name}"):
            return lambda *arguments: function(*arguments)  # noqa: PLW0108
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type("Unknown", (Unknown,), {"name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # The legacy format stores a module's class with its source code.
            return identifier[1]
        _, storage_class, key, _device, length, *view = identifier
        if any(view):
            raise pickle.UnpicklingError("it is from a torch before 0.4")
        dtype = _STORAGE_DTYPES.get(storage_class.name.rpartition(".")[2].removesuffix("Storage"), torch.uint8)
        if key not in self.storages:
            self.storages[key] = _Storage(self._read(key, length * dtype.itemsize), dtype)
        return _Storage(self.storages[key].data, dtype)


def _read_archive(file: IO[bytes]) -> Any:
    """The zip format of torch.save and torch.jit.save."""
    with ZipFile(file) as archive:
        names = archive.namelist()
        folder = names[0].partition("/")[0]
        if f"{folder}/data.pkl" not in names:
            raise pickle.UnpicklingError("this zip file is not from torch.save or torch.jit.save")

        def read(name: str) -> bytes:
            record = archive.getinfo(f"{folder}/{name}")
            if record.CRC == 0:  # torch can be told to write no checksums.
                del record.CRC
            return archive.read(record)

        if f"{folder}/byteorder" in names and read("byteorder") != b"little":
            raise pickle.UnpicklingError("it is from a big-endian machine")
        return _Unpickler(io.BytesIO(read("data.pkl")), lambda key, _: bytearray(read(f"data/{key}"))).load()


def _read_pickle(file: IO[bytes]) -> Any:
    """A plain pickle, or the legacy format of torch.save: five pickles, and then the bytes of each storage."""
    bytes_left = file.seek(0, io.SEEK_END)
    file.seek(0)

    def reserve(_key: str, size: int) -> bytearray:
        nonlocal bytes_left
        bytes_left -= size
        if bytes_left < 0:
            raise EOFError("the file ends early")
        return bytearray(size)

    first = _Unpickler(file, reserve)
    saved = first.load()
    storages = first.storages
    if isinstance(saved, int) and saved == LEGACY_MAGIC_NUMBER:
        version, system, content, order = (_Unpickler(file, reserve) for _ in range(4))
        _, _, saved, keys = version.load(), system.load(), content.load(), order.load()
        storages = content.storages
        for key in keys:
            data = storages.pop(key).data
            file.read(8)  # Its length, which is known already.
            if file.readinto(data) < len(data):  # type: ignore[attr-defined]
                raise EOFError("the file ends early")
    if storages:
        raise pickle.UnpicklingError("the values of its tensors are not in the file")
    return saved
