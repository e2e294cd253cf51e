"""OpenVINO on the CPU. It reads the model as ONNX, and NNCF quantises its weights."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves
from benchsuite.results.profile import RuntimeNode
from benchsuite.results.spec import Options
from benchsuite.zoo.backends.backend import required
from benchsuite.zoo.backends.exporting import Exporter, Flat, Recording, Runtime, has_vnni
from benchsuite.zoo.backends.onnx_graphs import MODEL, NODES, Exported, Node, write_onnx

CONVERTED = "model.xml"
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "ScaledDotProductAttention", "RNNSeq")
_TYPES = {"f32": "fp32", "f16": "fp16", "i8": "int8", "u8": "int8", "i4": "int4", "u4": "int4"}
# The number of activations that share a scale, when they are quantised at run time.
_GROUP = 32


def _library(name: str = "openvino") -> Any:
    """Both libraries send usage statistics if they can import this package."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ["NNCF_CI"] = "1"
    return required(name, "openvino")


def _about(node: Any, name: str) -> str:
    return str(node.get_rt_info()[name].astype(str))


class _Counters(Recording):
    """OpenVINO gives each node's mean over all runs so far, in whole microseconds."""

    def __init__(self, request: Any, infer: Callable[[], object], paths: dict[str, tuple[str, ...]]) -> None:
        self._request, self._infer, self._paths = request, infer, paths
        self._runs = self._runs_read = 0
        self._totals_ns: dict[tuple[str, str], int] = {}
        self.step()
        self.read()

    def step(self) -> None:
        self._infer()
        self._runs += 1

    def read(self) -> list[list[RuntimeNode]]:
        """Every step gets the mean."""
        steps, earlier_ns, self._runs_read = self._runs - self._runs_read, self._totals_ns, self._runs
        self._totals_ns = {
            (node.node_name, node.node_type): round(1e9 * node.real_time.total_seconds()) * self._runs
            for node in self._request.profiling_info
            if node.real_time
        }
        mean = [
            RuntimeNode(kind, self._paths.get(name, ()), max(ns - earlier_ns.get((name, kind), 0), 0) // steps)
            for (name, kind), ns in self._totals_ns.items()
        ]
        return [mean] * steps


class _Compiled(Runtime):
    library = "openvino"

    def __init__(self, folder: Path, options: Options) -> None:
        super().__init__(folder)
        self._is_dynamic = options.quantize == "int8-dynamic"
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            # Left to itself, it picks bf16 where it can, and quantises the activations of compressed weights.
            "INFERENCE_PRECISION_HINT": {"amp_bf16": "bf16", "amp": "bf16", "amp_fp16": "f16"}.get(
                options.precision, "f32"
            ),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": _GROUP if self._is_dynamic else 0,
        }
        self._compiled = self._compile(folder / CONVERTED)
        self._request = self._compiled.create_infer_request()

    def _compile(self, model: Any, **settings: Any) -> Any:
        return _library().Core().compile_model(model, "CPU", self._settings | settings)

    @staticmethod
    def _infer(request: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs are the runtime's own buffers, as they are in a serving loop."""
        arrays = [tensor.detach().numpy() for tensor in tensors]
        return tuple(map(torch.from_numpy, request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()))

    def run(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._infer(self._request, tensors)

    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("model.*"))

    def precisions(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for node in self._compiled.get_runtime_model().get_ordered_ops():
            if (kind := _about(node, "layerType")) in _PRODUCTS:
                ran = _TYPES.get(own := _about(node, "runtimePrecision"), own)
                stored = _TYPES.get(node.get_input_element_type(1).get_type_name(), ran)
                has_own_weights = kind == "FullyConnected" and stored.startswith("int") and stored != ran
                activations = "dynamic quantisation" if self._is_dynamic else ran
                counts[f"{stored} weights with {activations}" if has_own_weights else ran] += 1
        return dict(counts)

    def recording(self, eager: nn.Module, inputs: Any) -> Recording:
        compiled, tensors = self._compile(self.folder / CONVERTED, PERF_COUNT=True), list(leaves(inputs, Tensor))
        request, nodes, constants = compiled.create_infer_request(), [], set[str]()
        for node in compiled.get_runtime_model().get_ordered_ops():
            name, kind = node.get_friendly_name(), _about(node, "layerType")
            sources = [each.get_source_output().get_node().get_friendly_name() for each in node.inputs()]
            if kind != "Input" and constants.issuperset(sources):  # It is computed once, like a transposed weight.
                constants.add(name)
                continue
            names = [] if kind in ("Reorder", "Output") else _about(node, "originalLayersNames").split(",")
            nodes.append((Node(name, kind, sources, [name], []), names))
        paths = Exported(self.folder).paths_of(nodes)
        return _Counters(request, partial(self._infer, request, tensors), paths)

    def layer_outputs(self, inputs: Any) -> dict[str, Tensor]:
        model = _library().Core().read_model(self.folder / CONVERTED)
        made = {name for node in model.get_ordered_ops() for output in node.outputs() for name in output.get_names()}
        wanted = Exported(self.folder).first_outputs(made)
        model.add_outputs(list(wanted.values()))
        arrays = self._compile(model)([tensor.detach().numpy() for tensor in leaves(inputs, Tensor)])
        return {path: torch.from_numpy(arrays[name]) for path, name in wanted.items()}


class OpenVino(Exporter):
    # It converts the fp32 model itself, as autocast does.
    precisions = ("fp32", "torch_default", "amp", "amp_bf16", "amp_fp16")

    def import_libraries(self, options: Options) -> None:
        _library()

    def check(self, options: Options, device: torch.device) -> None:
        if options.precision in ("bf16", "fp16"):
            raise NotImplementedError(f"OpenVINO converts an fp32 model itself. Use amp_{options.precision}.")
        super().check(options, device)
        if options.quantize == "fp8-dynamic":
            raise NotImplementedError("OpenVINO has no fp8 arithmetic on a CPU.")
        # Otherwise it silently leaves the activations as they are.
        if options.quantize == "int8-dynamic" and not (has_vnni() and options.precision in Exporter.precisions):
            raise NotImplementedError(
                "OpenVINO quantises activations only in fp32, on a CPU with VNNI. Use --quantize int8-weight-only."
            )
        wanted = {"amp": "BF16", "amp_bf16": "BF16", "amp_fp16": "FP16"}.get(options.precision)
        if wanted and wanted not in _library().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise NotImplementedError(f"OpenVINO has no {wanted.lower()} on this CPU.")

    def write(self, model: Flat, options: Options, folder: Path) -> None:
        _library("onnxscript")
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write_onnx(model, Path(scratch))
            Path(scratch, NODES).rename(folder / NODES)
            converted = _library().Core().read_model(Path(scratch, MODEL))
            if options.quantize != "none":
                nncf = _library("nncf")
                if options.quantize == "int4-weight-only":
                    converted = nncf.compress_weights(
                        converted, mode=nncf.CompressWeightsMode.INT4_SYM, group_size=_GROUP
                    )
                else:
                    converted = nncf.compress_weights(converted, mode=nncf.CompressWeightsMode.INT8_ASYM)
            _library().save_model(converted, folder / CONVERTED, compress_to_fp16=False)

    def load(self, options: Options, folder: Path) -> Runtime:
        return _Compiled(folder, options)
