"""Libraries whose C, C++ or Rust code opens files by name. They are given the file's place in the overlay."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from inspect import getattr_static
from types import ModuleType
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from benchsuite.sandbox.overlay import Overlay
from benchsuite.sandbox.replacing import Function, after_import, replace_everywhere

# "mode" and "shared" mean that the next argument, of that name, says whether the function writes.
Use = Literal["read", "write", "mode", "shared", "database", "dataset", "lmdb"]


class Opener(NamedTuple):
    """The path is the argument at `position`, or the one named `keyword`."""

    module: str
    name: str
    position: int
    keyword: str
    use: Use


OPENERS = (
    Opener("torch", "_C.PyTorchFileWriter.__init__", 1, "", "write"),
    Opener("torch", "_C.PyTorchFileReader.__init__", 1, "", "read"),
    Opener("torch", "_C.ScriptModule.save", 1, "filename", "write"),
    Opener("torch", "_C.ScriptFunction.save", 1, "filename", "write"),
    Opener("torch", "_C.import_ir_module", 1, "", "read"),
    Opener("torch", "_C._autograd._ProfilerResult.save", 1, "", "write"),
    Opener("torch", "UntypedStorage.from_file", 0, "filename", "shared"),
    Opener("torch", "from_file", 0, "filename", "shared"),
    Opener("torchvision.io.image", "read_file", 0, "path", "read"),
    Opener("torchvision.io.image", "write_file", 0, "filename", "write"),
    Opener("safetensors", "serialize_file", 1, "filename", "write"),
    Opener("safetensors", "safe_open", 0, "filename", "read"),
    Opener("tokenizers", "Tokenizer.save", 1, "path", "write"),
    Opener("tokenizers", "Tokenizer.from_file", 0, "path", "read"),
    Opener("tokenizers", "Tokenizer.train", 1, "files", "read"),
    Opener("tokenizers", "models.Model.save", 1, "folder", "write"),
    Opener("_sqlite3", "connect", 0, "database", "database"),
    Opener("h5py", "File.__init__", 1, "name", "mode"),
    Opener("soundfile", "SoundFile._open", 1, "file", "mode"),
    Opener("cv2", "imread", 0, "filename", "read"),
    Opener("cv2", "imwrite", 0, "filename", "write"),
    Opener("cv2", "VideoWriter", 0, "filename", "write"),
    Opener("cv2", "VideoCapture", 0, "filename", "read"),
    Opener("lmdb", "open", 0, "path", "lmdb"),
    Opener("pyarrow.dataset", "dataset", 0, "source", "read"),
    Opener("pyarrow.dataset", "write_dataset", 1, "base_dir", "dataset"),
    Opener("pyarrow.csv", "read_csv", 0, "input_file", "read"),
    Opener("pyarrow.json", "read_json", 0, "input_file", "read"),
    Opener("pyarrow.feather", "write_feather", 1, "dest", "write"),
    Opener("pyarrow.feather", "read_table", 0, "source", "read"),
    Opener("pyarrow", "memory_map", 0, "path", "mode"),
    Opener("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where", "write"),
    Opener("pyarrow.parquet.core", "ParquetFile.__init__", 1, "source", "read"),
    Opener("pyarrow.parquet.core", "read_table", 0, "source", "read"),
)
# What libsndfile calls the mode for reading.
_SFM_READ = 0x10


def _to_read(overlay: Overlay, path: str) -> str:
    if overlay.is_empty:
        return path
    try:
        node = overlay.find(path)
        # The program lists a folder by itself, so all its entries must be in one place.
        return overlay.for_program(f"{path}/") if node.is_changed else node.location
    except OSError:
        return overlay.root + os.path.abspath(path)


def _database(overlay: Overlay, name: str) -> str:
    path, mark, options = name.partition("?") if name.startswith("file:") else (name, "", "")
    is_uri = path.startswith("file:")
    path = unquote(path.removeprefix("file:").removeprefix("//")) if is_uri else path
    if path in ("", ":memory:") or "mode=memory" in options:
        return name
    if "mode=ro" in options or "immutable=1" in options:
        place = _to_read(overlay, path)
    else:
        for beside in filter(os.path.exists, (f"{path}-wal", f"{path}-journal")):
            overlay.to_write(beside)
        place = overlay.to_write(path)
    return f"file:{quote(place)}{mark}{options}" if is_uri else place


def _dataset(overlay: Overlay, path: str) -> str:
    """A folder in which the library may replace any file."""
    place = overlay.for_program(f"{path}/")
    for parent, _, names in os.walk(path):
        for name in names:
            overlay.to_write(f"{parent}/{name}")
    return place


def _lmdb(overlay: Overlay, path: str, options: dict[str, Any]) -> str:
    """Even a reader would write to the file of locks."""
    is_folder = options.get("subdir", True)
    data, locks = (f"{path}/data.mdb", f"{path}/lock.mdb") if is_folder else (path, f"{path}-lock")
    if options.get("readonly"):
        if not overlay.is_writable(overlay.find(path)):
            options["lock"] = False
        place = _to_read(overlay, data)
    else:
        if is_folder and not os.path.exists(path):
            os.mkdir(path)
        overlay.to_write(locks, keep=False)
        place = overlay.to_write(data)
    return os.path.dirname(place) if is_folder else place


def _place(overlay: Overlay, use: Use, path: str, how: object, options: dict[str, Any]) -> str:
    if use == "lmdb":
        return _lmdb(overlay, path, options)
    if use == "dataset":
        return _dataset(overlay, path)
    if use == "database":
        return _database(overlay, path)
    if use == "read" or (use != "write" and how in (None, False, "r", "rb", _SFM_READ)):
        return _to_read(overlay, path)
    return overlay.to_write(path, keep=use != "write" and how != "w")


def _redirected(overlay: Overlay, opener: Opener, function: Function) -> Function:
    def call(*given: Any, **kwargs: Any) -> Any:
        args, at = list(given), opener.position
        arguments: Any = args if at < len(args) else kwargs
        key = at if at < len(args) else opener.keyword
        path = args[at] if at < len(args) else kwargs.get(opener.keyword)
        how = args[at + 1] if at + 1 < len(args) else kwargs.get(opener.use)

        def moved(one: Any) -> Any:
            is_local = isinstance(one, str | os.PathLike) and "://" not in str(one).removeprefix("file://")
            return _place(overlay, opener.use, os.fsdecode(one), how, kwargs) if is_local else one

        if path is not None:
            arguments[key] = list(map(moved, path)) if isinstance(path, list) else moved(path)
        return function(*args, **kwargs)

    return call


def _patch(overlay: Overlay, openers: list[Opener], module: ModuleType) -> None:
    functions = {}
    for opener in openers:
        *owners, name = opener.name.split(".")
        with suppress(AttributeError, TypeError):  # Another version of the library. The kernel refuses its writes.
            owner = reduce(getattr, owners, module)
            new = _redirected(overlay, opener, original := getattr(owner, name))
            if isinstance(owner, type):
                setattr(
                    owner, name, staticmethod(new) if isinstance(getattr_static(owner, name), staticmethod) else new
                )
            else:
                functions[original] = new
    replace_everywhere(functions)


def _patch_numpy(module: ModuleType) -> None:
    """`loadtxt` and `savetxt` take Python's `open` from a table."""
    with suppress(AttributeError):
        module._file_openers._file_openers[None] = open


def redirect_libraries(overlay: Overlay) -> None:
    by_module: dict[str, list[Opener]] = defaultdict(list)
    for opener in OPENERS:
        by_module[opener.module].append(opener)
    hooks: dict[str, Callable[[ModuleType], None]] = {
        name: partial(_patch, overlay, openers) for name, openers in by_module.items()
    }
    after_import(hooks | {"numpy.lib._datasource": _patch_numpy})
