"""What the back ends share that export a model to files, and run those in a runtime of their own."""

import hashlib
import json
import re
import shutil
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from benchsuite.errors import BenchsuiteError
from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.modes import Export
from benchsuite.results.profile import RuntimeNode
from benchsuite.results.spec import Options
from benchsuite.zoo.backends.backend import Backend

# The two sides of `ab` each have one, and one more is being written.
MAX_SHARED = 3
_DONE, PRECISIONS = "exported.json", "precisions.json"
_shared: list[Path] = []


def share(parent: str | None, key: str) -> None:
    """Processes that give the same arguments export the model only once."""
    _shared[:] = [Path(parent, hashlib.sha256(key.encode(errors="replace")).hexdigest())] if parent else []


class Flat(nn.Module):
    """The model with only tensors as its arguments and its results, as an exporter needs it."""

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.module, self._inputs, self.training = module, [inputs], False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        following = iter(tensors)
        inputs = map_leaves(lambda _: next(following), self._inputs[0], Tensor)
        return tuple(leaves(self.module(**inputs) if isinstance(inputs, dict) else self.module(*inputs), Tensor))

    def exported(self) -> torch.export.ExportedProgram:
        # Two arguments that are one tensor would become one input.
        return torch.export.export(self, tuple(each.clone() for each in leaves(self._inputs, Tensor)), strict=False)


def layer_path(path_in_flat: str) -> str:
    return path_in_flat.removeprefix("module").removeprefix(".")


class Recording(ABC):
    """The exported model with the runtime's profiler on."""

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def read(self) -> list[list[RuntimeNode]]:
        """The nodes of each step since the last call."""


class Runtime(nn.Module, ABC):
    """Takes the model's own arguments, and returns the tensors of its output."""

    export: Export
    library: ClassVar[str]

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.temporary: object = None

    def forward(self, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
        return self.run(list(leaves((args, kwargs), Tensor)))

    @abstractmethod
    def run(self, tensors: list[Tensor]) -> Sequence[Tensor]: ...

    @abstractmethod
    def size_bytes(self) -> int: ...

    def precisions(self) -> dict[str, int]:
        """The number of matrix products and convolutions that run in each precision, as the exporter stored it."""
        counts: dict[str, int] = json.loads((self.folder / PRECISIONS).read_text())
        return counts

    @abstractmethod
    def recording(self, eager: nn.Module, inputs: Any) -> Recording: ...

    def layer_outputs(self, inputs: Any) -> dict[str, Tensor]:
        """The first output of each layer that can still be seen, by its path."""
        return {}


def has_vnni() -> bool:
    """Whether the CPU has x86's instructions for products of 8-bit integers."""
    found = torch.cpu.get_capabilities()
    return bool(found.get("avx512_vnni") or found.get("avx_vnni"))


def _reason(error: BaseException) -> str:
    """An exporter wraps the real error, and adds pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines() if line.strip()]
    about = next(
        (line for line in lines if re.search(r"No conversion rule|[Nn]ot (supported|implemented)", line)), None
    )
    return f"{type(error).__name__}: {about or next(iter(lines), '')}"[:400]


def _refuse_state(model: Flat, tensors: list[Tensor]) -> None:
    """An exporter makes constants of the buffers, and drops the work that only updates them."""
    if next(model.buffers(), None) is None:
        return
    with torch.no_grad():
        model(*tensors)  # The first call may fill a cache.
        before = {name: (buffer, buffer._version) for name, buffer in model.module.named_buffers()}
        model(*tensors)
    for name, buffer in model.module.named_buffers():
        if name not in before or before[name][0] is not buffer or before[name][1] != buffer._version:
            raise NotImplementedError(f"Each call updates its buffer {name}, and an export would leave that work out.")


class Exporter(Backend):
    """A subclass writes the files, and loads them."""

    precisions: ClassVar[tuple[str, ...]] = ("fp32", "torch_default")
    devices: ClassVar[tuple[str, ...]] = ("cpu",)

    def check(self, options: Options, device: torch.device) -> None:
        name = f"The {options.backend} back end"
        if device.type not in self.devices:
            raise NotImplementedError(f"{name} runs only on {' and '.join(self.devices)}.")
        if options.precision not in self.precisions:
            raise NotImplementedError(f"{name} has no {options.precision}. Use {self.precisions[0]}.")
        if options.compile_mode != "default" or options.dynamic_shapes or options.compile_blocks or options.freeze:
            raise NotImplementedError(f"{name} has no compile modes, and exports for fixed shapes.")
        self.import_libraries(options)

    def compiled(self, module: nn.Module, options: Options) -> nn.Module:
        """Exporting needs the inputs, so it comes later."""
        return module

    @abstractmethod
    def write(self, model: Flat, options: Options, folder: Path) -> None: ...

    @abstractmethod
    def load(self, options: Options, folder: Path) -> Runtime: ...

    def exported(self, module: nn.Module, inputs: Any, options: Options) -> Runtime:
        """Raises NotImplementedError, with the exporter's or the runtime's reason."""
        temporary = None if _shared else tempfile.TemporaryDirectory(prefix="benchsuite-export-")
        folder = Path(temporary.name, "model") if temporary else _shared[0]
        if not (folder / _DONE).exists():
            _refuse_state(Flat(module, inputs), list(leaves(inputs, Tensor)))
        try:
            if not (folder / _DONE).exists():
                self._write_atomically(Flat(module, inputs), options, folder)
            runtime = self.load(options, folder)
        except (MemoryError, OSError, torch.OutOfMemoryError, BenchsuiteError):
            raise
        except Exception as error:
            traceback.print_exc()
            raise NotImplementedError(f"{options.backend} cannot export this model. {_reason(error)}") from error
        folder.touch()
        runtime.temporary = temporary
        runtime.export = Export(
            library=f"{runtime.library} {version(runtime.library)}",
            seconds=json.loads((folder / _DONE).read_text())["seconds"],
            size_bytes=runtime.size_bytes(),
            precisions=runtime.precisions(),
        )
        return runtime

    def _write_atomically(self, model: Flat, options: Options, folder: Path) -> None:
        for old in sorted(folder.parent.glob("[!.]*"), key=lambda each: each.stat().st_mtime)[: 1 - MAX_SHARED]:
            shutil.rmtree(old, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as staging, torch.no_grad():
            (made := Path(staging, "model")).mkdir()
            started_s = perf_counter()
            self.write(model, options, made)
            (made / _DONE).write_text(json.dumps({"seconds": perf_counter() - started_s}))
            with suppress(OSError):  # The other side of `ab` may have been first.
                made.rename(folder)
