"""Reads the pickles that `torch.load(weights_only=True)` refuses. Nothing that a pickle names is imported or called."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, Self
from zipfile import ZipFile

import torch
from torch import Tensor

LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128, "QInt32": torch.int32,
}  # fmt: skip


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
    "torch.storage._load_from_bytes": lambda data: read_pickle(io.BytesIO(data)),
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


def read_archive(file: IO[bytes]) -> Any:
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


def read_pickle(file: IO[bytes]) -> Any:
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
