"""Puts this process, and all that it starts, into a sandbox."""

import getpass
import json
import linecache
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Container
from contextlib import suppress
from functools import partial
from inspect import signature
from pathlib import Path
from types import FunctionType
from typing import Any

from benchsuite.sandbox import Sandbox, kernel, leftovers
from benchsuite.sandbox.commands import Command
from benchsuite.sandbox.functions import Functions
from benchsuite.sandbox.libraries import redirect_libraries
from benchsuite.sandbox.overlay import Overlay, WriteRefused, is_under, real
from benchsuite.sandbox.replacing import replace_everywhere

# Tells a Python that the user's code starts how to join the sandbox. It finds this module through STARTUP.
VARIABLE = "BENCHSUITE_SANDBOX"
STARTUP = str(Path(__file__).with_name("startup"))
# A script that writes this much before its first steps is told how to keep it.
MUCH_DATA_BYTES = 32 * 10**6
# Shared memory, devices and a process's own settings.
SYSTEM_FOLDERS = ("/dev", "/proc")
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "file:./mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
# These start compilers, which write only to the caches and the temporary folder.
_COMPILING = re.compile(r"(torch\.(_inductor|utils\.cpp_extension)|triton|ctypes\.util)(\.|$)")
_CHANGING_EVENTS = {"os.remove", "os.rmdir", "os.rename", "os.truncate", "os.mkdir", "os.chmod", "os.utime"}
_overlay: Overlay | None = None


def _from_variable(name: str, default: str | Path) -> Path:
    return Path(os.environ.get(name) or default).expanduser()


def cache_home() -> Path:
    return _from_variable("XDG_CACHE_HOME", "~/.cache")


def _caches() -> list[str]:
    """Not all of ~/.cache, where some projects keep their checkpoints."""
    hub, torch = (
        _from_variable("HF_HOME", cache_home() / "huggingface"),
        _from_variable("TORCH_HOME", cache_home() / "torch"),
    )
    folders = [
        _from_variable("HF_HUB_CACHE", hub / "hub"),
        _from_variable("HF_DATASETS_CACHE", hub / "datasets"),
        _from_variable("HF_XET_CACHE", hub / "xet"),
        _from_variable("HF_MODULES_CACHE", hub / "modules"),
        torch / "hub",
        _from_variable("PYTORCH_KERNEL_CACHE_PATH", cache_home() / "torch" / "kernels"),
        _from_variable("TORCH_EXTENSIONS_DIR", cache_home() / "torch_extensions"),
        _from_variable("TORCHINDUCTOR_CACHE_DIR", ""),
        _from_variable("TRITON_CACHE_DIR", _from_variable("TRITON_HOME", "~") / ".triton" / "cache"),
        _from_variable("CUDA_CACHE_PATH", "~/.nv/ComputeCache"),
        cache_home() / "benchsuite" / "limits",
    ]
    # A variable may name the project itself.
    caches = [path for path in map(os.path.realpath, folders) if not is_under(os.getcwd(), [path])]
    for path in caches:
        with suppress(OSError):
            os.makedirs(path, exist_ok=True)
    return caches


def _make_missing(paths: list[str]) -> list[str]:
    """The kernel can only allow what exists. A name with a suffix becomes a file, and any other a folder."""
    missing = [path for path in paths if not os.path.lexists(path)]
    for path in map(Path, missing):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch() if re.fullmatch(r"\.[A-Za-z]\w*", path.suffix) else path.mkdir(exist_ok=True)
    return missing


def enter(sandbox: Sandbox, folder: str) -> None:
    """`folder` is empty, and is thrown away later. The process must not have other threads yet."""
    with suppress(KeyError, OSError):  # Inductor would otherwise look for its cache in the new temporary folder.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}")
    os.mkdir(temporary := f"{folder}/t")  # The name is short, because the path of a Unix socket has a limit.
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temporary))
    tempfile.tempdir = None
    os.environ.update({name: value for name, value in TRACKERS_OFF.items() if name not in sandbox.variables})

    chosen = sorted(set(map(os.path.realpath, sandbox.allowed)))
    allowed = [path for path in chosen if not is_under(path, set(chosen) - {path})]
    missing = _make_missing(allowed)
    if (place := sandbox.shared_folder or folder) == folder:
        Overlay.create(folder)
    writable = [temporary, *_caches(), *map(os.path.realpath, sandbox.own)]
    with suppress(KeyError, OSError):  # Inductor's precompiled headers ignore its variable, and take seconds to make.
        if (compiled := os.path.realpath(os.environ["TORCHINDUCTOR_CACHE_DIR"])) in writable:
            os.symlink(compiled, f"{temporary}/torchinductor_{getpass.getuser()}")
    if has_landlock := bool(kernel.landlock_version()):
        kernel.allow_writes_only_under([*SYSTEM_FOLDERS, folder, place, *writable, *allowed])
    os.environ[VARIABLE] = json.dumps([folder, place, writable, allowed, has_landlock])
    os.environ.update(_variables_for_python(os.environ))
    overlay = join()
    for path in missing:
        overlay.hide(path)
    unhidden = set()
    for path, location in sandbox.other_versions.items():
        with suppress(NotADirectoryError):  # Today a file has the name of its folder, so it cannot be opened.
            if not overlay.show_instead(path, location):
                unhidden.add(path)
    if sandbox.other_versions:
        sys.addaudithook(partial(_refuse_todays_copy, sandbox.other_versions, unhidden))


def _refuse_todays_copy(paths: Container[str], unhidden: set[str], event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    if (path := os.path.abspath(os.fsdecode(arguments[0]))) in unhidden:
        raise RuntimeError(f"{path} is today's copy, and not this version's. Keep it outside --allow-writes.")
    if path in paths and not sys._getframe(1).f_globals.get("__name__", "").startswith("benchsuite.sandbox"):
        raise RuntimeError(f"{path} is today's copy, and not this version's. Read it with Python's `open`.")


def _variables_for_python(env: Any) -> dict[str, str]:
    others = [each for each in os.fsdecode(env.get("PYTHONPATH", "")).split(os.pathsep) if each not in ("", STARTUP)]
    return {"PYTHONPATH": os.pathsep.join([STARTUP, *others])}


def join() -> Overlay:
    """Redirect the writes of this process. `enter` was called in it, or in a process above it."""
    global _overlay  # noqa: PLW0603
    folder, place, writable, allowed, has_landlock = json.loads(setting := os.environ[VARIABLE])
    _overlay = overlay = Overlay(place, writable, allowed, is_local=place == folder)
    sys.dont_write_bytecode = True
    functions = Functions(overlay)
    replace_everywhere(functions.replacements() | {real.system: _system})
    # Each torch.manual_seed formats the stack, which checks every source file on it. A data set may do that per sample.
    linecache.checkcache = FunctionType(linecache.checkcache.__code__, vars(linecache) | {"os": real}, None, (None,))
    redirect_libraries(overlay)
    leftovers.record_shared_memory(folder)
    _redirect_children(overlay, functions, setting, has_landlock=has_landlock)
    if not has_landlock:
        sys.addaudithook(partial(_refuse_unseen, [*SYSTEM_FOLDERS, folder, place, *writable, *allowed]))
    return overlay


def _system(command: Any) -> int:
    """The wait status, as os.system gives it."""
    code = subprocess.call(os.fsdecode(command), shell=True)
    return code << 8 if code >= 0 else -code


def _is_python(words: list[str]) -> bool:
    """One that will join the sandbox by itself."""
    ignores_variables = len(words) > 1 and re.fullmatch(r"-\w*[IES]\w*", words[1])
    return bool(re.fullmatch(r"python[\d.]*", os.path.basename(words[0])) and not ignores_variables)


def _is_started_by_compiler() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "subprocess"):
        frame = frame.f_back
    return bool(_COMPILING.match(frame.f_globals.get("__name__", "")))


def _redirect_children(overlay: Overlay, functions: Functions, setting: str, *, has_landlock: bool) -> None:
    start = subprocess.Popen.__init__
    parameters = signature(start)

    def start_in_sandbox(*args: Any, **kwargs: Any) -> None:
        given = parameters.bind(*args, **kwargs).arguments
        own_words = given["args"]
        env = os.environ if given.get("env") is None else given["env"]
        given["env"] = {**env, **_variables_for_python(env), VARIABLE: setting}
        command = Command(overlay, os.path.abspath(os.fsdecode(given.get("cwd") or ".")))
        if given.get("cwd") is not None:
            given["cwd"] = functions.working_folder(given["cwd"])
        is_one = isinstance(given["args"], str | bytes | os.PathLike)
        words = list(map(os.fsdecode, [given["args"]] if is_one else given["args"]))
        is_line = bool(given.get("shell") and words)
        is_plain_line = is_line and not re.search(r"[;&|<>`$\n]", words[0])
        if words and not (
            _is_python(words[0].split() or [""] if is_plain_line else words) or _is_started_by_compiler()
        ):
            given["args"] = [command.line(words[0]), *words[1:]] if is_line else command.arguments(words)
            if not (has_landlock or command.is_understood):
                given["preexec_fn"] = partial(_then_refuse_writes, given.get("preexec_fn"))
        start(**given)
        given["self"].args = own_words  # An error shows the command as it was written.

    subprocess.Popen.__init__ = start_in_sandbox  # type: ignore[method-assign]


def _then_refuse_writes(first: Any) -> None:
    if first:
        first()
    kernel.refuse_writes()


def _refuse_unseen(writable: list[str], event: str, arguments: tuple[Any, ...]) -> None:
    """Without Landlock: an audit hook for the ways around the replaced functions, such as io.FileIO."""
    if event == "open":
        if arguments[1] is not None and sys._getframe(1).f_code is Functions.open_file.__code__:
            return  # Its opener comes here next, with the place in the overlay.
        paths = arguments[:1] if arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC) else ()
    elif event in _CHANGING_EVENTS:
        paths = arguments[: 2 if event == "os.rename" else 1]
    elif event == "os.exec" and not _is_python([os.fsdecode(arguments[0])]):
        kernel.refuse_writes()
        return
    elif event == "os.posix_spawn" and sys._getframe(1).f_globals.get("__name__") != "subprocess":
        raise WriteRefused("This kernel cannot stop the writes of a program from os.posix_spawn. Use subprocess.")
    else:
        return
    for path in (os.fsdecode(each) for each in paths if not isinstance(each, int)):
        if not is_under(os.path.normpath(os.path.join(real.getcwd(), path)), writable):
            raise PermissionError(13, "Permission denied", path)


def much_data() -> str | None:
    """The advice for a script that has written much, such as a dataset."""
    sizes = _overlay.written_bytes() if _overlay else {}
    if (total := sum(sizes.values())) < MUCH_DATA_BYTES:
        return None
    folder = os.path.commonpath([path for path, size in sizes.items() if size >= max(sizes.values()) / 10])
    return (
        f"{total / 1e6:,.0f} MB were written, most of it in {folder}. That is thrown away, so each process writes"
        f" it again. To keep downloaded or prepared data, add --allow-writes {folder}."
    )
