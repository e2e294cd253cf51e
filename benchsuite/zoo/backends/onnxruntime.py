"""ONNX Runtime on the CPU, with its own quantisers."""

import json
import os
import platform
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves
from benchsuite.results.profile import RuntimeNode
from benchsuite.results.spec import Options
from benchsuite.zoo.backends.backend import required
from benchsuite.zoo.backends.exporting import PRECISIONS, Exporter, Flat, Recording, Runtime, has_vnni
from benchsuite.zoo.backends.onnx_graphs import MODEL, Exported, Node, write_onnx

OPTIMISED = "optimised.onnx"
_PRODUCTS = re.compile(r"MatMul|Gemm|Conv|Attention|LSTM|GRU")
_WEIGHT_BITS = {"int8-weight-only": 8, "int4-weight-only": 4}
_BLOCK = 32


def _library(name: str = "onnxruntime") -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    required("onnxruntime", "onnxruntime").disable_telemetry_events()
    return required(name, "onnxruntime")


def _session(model: Path, **settings: Any) -> Any:
    options = _library().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    for name, value in settings.items():
        setattr(options, name, value)
    if "optimized_model_filepath" in settings:
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimised.data")
    return _library().InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _graph(file: Path) -> Any:
    return _library("onnx").load(file, load_external_data=False)


def _saturates() -> bool:
    """Without VNNI, an x86 CPU adds the products of 8-bit numbers in 16 bits. Full weights then give errors of 20%."""
    return platform.machine() == "x86_64" and not has_vnni()


def _precision_of(node: Any) -> str:
    if node.op_type == "MatMulNBits":
        return f"int{next(each.i for each in node.attribute if each.name == 'bits')} weights with fp32"
    if not re.search("Integer|Quant|QLinear|^Q[A-Z]", node.op_type):
        return "fp32"
    return "int8 with 7-bit weights" if _saturates() else "int8"


class _Session(Runtime):
    library = "onnxruntime"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._session = _session(folder / MODEL)
        self._names = [each.name for each in self._session.get_inputs()]

    def _feed(self, tensors: list[Tensor]) -> dict[str, Any]:
        return {name: tensor.detach().numpy() for name, tensor in zip(self._names, tensors, strict=True)}

    def run(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return tuple(map(torch.from_numpy, self._session.run(None, self._feed(tensors))))

    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob(f"{MODEL}*"))

    def recording(self, eager: nn.Module, inputs: Any) -> Recording:
        return _Recorder(self.folder, self._feed(list(leaves(inputs, Tensor))))

    def layer_outputs(self, inputs: Any) -> dict[str, Tensor]:
        model, onnx = _graph(self.folder / MODEL), _library("onnx")
        made = {name for node in model.graph.node for name in node.output}
        wanted = Exported(self.folder).first_outputs(made)
        new = set(wanted.values()) - {each.name for each in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in new)
        onnx.save(model, file := self.folder / "every_layer.onnx")
        arrays = _session(file).run(list(wanted.values()), self._feed(list(leaves(inputs, Tensor))))
        return dict(zip(wanted, map(torch.from_numpy, arrays), strict=True))


class _Recorder(Recording):
    """A session writes its profile only once, so each `read` is followed by a new session."""

    def __init__(self, folder: Path, feed: dict[str, Any]) -> None:
        self._folder, self._feed = folder, feed
        self._scratch = tempfile.TemporaryDirectory(prefix=".", dir=folder.parent)
        self._open()

    def _open(self) -> None:
        scratch = Path(self._scratch.name)
        self._session = _session(
            self._folder / MODEL,
            enable_profiling=True,
            profile_file_prefix=str(scratch / "profile"),
            optimized_model_filepath=str(scratch / OPTIMISED),
        )
        nodes = [
            Node(node.name, node.op_type, list(node.input), list(node.output), [])
            for node in _graph(scratch / OPTIMISED).graph.node
        ]
        exported = Exported(self._folder)
        self._paths = exported.paths_of([(node, self._old_names(node)) for node in nodes])
        for _ in range(2):  # The second run is the first with its memory planned.
            self.step()

    @staticmethod
    def _old_names(node: Node) -> list[str]:
        """These have the name of a tensor that they only convert."""
        return [] if node.operator.startswith(("Reorder", "DynamicQuantizeLinear")) else [*node.outputs, node.name]

    def step(self) -> None:
        self._session.run(None, self._feed)

    def read(self) -> list[list[RuntimeNode]]:
        steps: list[list[RuntimeNode]] = [[]]
        for event in json.loads(Path(self._session.end_profiling()).read_bytes()):
            name = event["name"].removesuffix("_kernel_time")
            if name == "model_run":
                steps.append([])
            elif name != event["name"] and name in self._paths:  # The others are inside a loop or a branch.
                steps[-1].append(RuntimeNode(event["args"]["op_name"], self._paths[name], 1000 * event["dur"]))
        self._open()
        return steps[2:-1]


def _quantize(folder: Path, mode: str) -> None:
    model = _library("onnx").load(folder / MODEL)
    for file in folder.glob(f"{MODEL}*"):
        file.unlink()
    del model.graph.value_info[:]  # The quantiser transposes weights, and would then refuse their old shapes.
    if mode == "int8-dynamic":
        # Its ConvInteger is many times slower than a convolution in fp32.
        quantize = _library("onnxruntime.quantization").quantize_dynamic
        quantize(
            model,
            folder / MODEL,
            ["MatMul", "Gemm"],
            per_channel=True,
            reduce_range=_saturates(),
            use_external_data_format=True,
        )
        return
    quantizers = _library("onnxruntime.quantization.matmul_nbits_quantizer")
    config = quantizers.DefaultWeightOnlyQuantConfig(block_size=_BLOCK, is_symmetric=True, bits=_WEIGHT_BITS[mode])
    quantizer = quantizers.MatMulNBitsQuantizer(model, bits=_WEIGHT_BITS[mode], algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / MODEL), use_external_data_format=True)


class OnnxRuntime(Exporter):
    def import_libraries(self, options: Options) -> None:
        _library()

    def check(self, options: Options, device: torch.device) -> None:
        super().check(options, device)
        if options.quantize == "fp8-dynamic":
            raise NotImplementedError("ONNX Runtime has no fp8 on a CPU.")

    def write(self, model: Flat, options: Options, folder: Path) -> None:
        _library("onnxscript")
        write_onnx(model, folder)
        if options.quantize != "none":
            _quantize(folder, options.quantize)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _session(folder / MODEL, optimized_model_filepath=str(file := Path(scratch, OPTIMISED)))
            products = (node for node in _graph(file).graph.node if _PRODUCTS.search(node.op_type))
            (folder / PRECISIONS).write_text(json.dumps(Counter(map(_precision_of, products))))

    def load(self, options: Options, folder: Path) -> Runtime:
        return _Session(folder)
