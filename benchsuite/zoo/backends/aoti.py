"""AOTInductor: torch.export, and then inductor's kernels with a wrapper in C++."""

import ctypes
import json
import os
import time
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves
from benchsuite.results.profile import RuntimeNode
from benchsuite.results.spec import Options
from benchsuite.zoo.backends.exporting import PRECISIONS, Exporter, Flat, Recording, Runtime, layer_path
from benchsuite.zoo.backends.torchao import precisions_of, quantize

PACKAGE, MARKED = "model.pt2", "marked.pt2"
CLOCKS = "BENCHSUITE_KERNEL_CLOCKS"


def _inductor() -> Any:
    import_module("torch._inductor.codecache")  # Loading a package needs it.
    return import_module("torch._inductor")


class _Recorder(Recording):
    """The marked package finds this object's array through an environment variable, and writes the clock there."""

    def __init__(self, call: Any, tensors: list[Tensor], sources: list[list[str]]) -> None:
        self._call, self._tensors = call, tensors
        self._paths = [tuple(layer_path(source) for source in each if source) for each in sources]
        self._clocks_ns = (ctypes.c_int64 * len(sources))()
        os.environ[CLOCKS] = str(ctypes.addressof(self._clocks_ns))
        self._steps: list[list[tuple[int, int]]] = []
        self.step()
        self._steps.clear()

    def step(self) -> None:
        ctypes.memset(self._clocks_ns, 0, ctypes.sizeof(self._clocks_ns))
        self._call(*self._tensors)
        ended = time.clock_gettime_ns(time.CLOCK_MONOTONIC), -1
        self._steps.append([*sorted((ns, at) for at, ns in enumerate(self._clocks_ns) if ns), ended])

    def read(self) -> list[list[RuntimeNode]]:
        steps, self._steps = self._steps, []
        return [
            [
                RuntimeNode("kernel", self._paths[at], end_ns - start_ns)
                for (start_ns, at), (end_ns, _) in pairwise(marks)
            ]
            for marks in steps
        ]


class _Package(Runtime):
    library = "torch"

    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder)
        self._options = options
        self._call = _inductor().aoti_load_package(str(folder / PACKAGE))

    def run(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = self._call(*tensors)
        return outputs

    def size_bytes(self) -> int:
        return (self.folder / PACKAGE).stat().st_size

    def recording(self, eager: nn.Module, inputs: Any) -> Recording:
        """A package has no names of modules. So a second one is compiled, which reads the clock before each kernel."""
        tensors = list(leaves(inputs, Tensor))
        if not all(tensor.is_cpu for tensor in tensors):
            raise NotImplementedError("AOTInductor has layer rows only on a CPU.")
        if not (file := self.folder / MARKED).exists():
            self._write_marked(Flat(eager, inputs), file)
        sources = json.loads(file.with_suffix(".json").read_text())
        return _Recorder(_inductor().aoti_load_package(str(file)), tensors, sources)

    def _write_marked(self, model: Flat, file: Path) -> None:
        from benchsuite.profiler.capture.torch_private import kernel_labels  # Timing must not depend on private names.

        if self._options.quantize != "none":
            quantize(model.module, self._options, torch.device("cpu"))
        unfinished = file.with_name(f"{os.getpid()}-{file.name}")
        with kernel_labels.clocked_in_cpp(CLOCKS) as sources, torch.no_grad():
            _inductor().aoti_compile_and_package(model.exported(), package_path=str(unfinished))
        file.with_suffix(".json").write_text(json.dumps(sources))
        unfinished.rename(file)


class Aoti(Exporter):
    precisions = ("fp32", "tf32", "torch_default", "fp16", "bf16")
    devices = ("cpu", "cuda")

    def write(self, model: Flat, options: Options, folder: Path) -> None:
        (folder / PRECISIONS).write_text(json.dumps(precisions_of(model, options)))
        _inductor().aoti_compile_and_package(model.exported(), package_path=str(folder / PACKAGE))

    def load(self, options: Options, folder: Path) -> Runtime:
        return _Package(folder, options)
