"""Every setting of one run."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Literal

Test = Literal["eval", "train"]
Precision = Literal["fp32", "tf32", "fp16", "bf16", "amp", "amp_fp16", "amp_bf16", "torch_default"]
# A script may also be seen to use float64.
SeenPrecision = Literal[Precision, "fp64"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
BackendName = Literal["inductor", "cudagraph", "aot_eager", "onnxruntime", "openvino", "aoti"]
# These export the model, and run it in a runtime of their own.
EXPORTERS = ("onnxruntime", "openvino", "aoti")
Quantization = Literal["none", "int8-dynamic", "int8-weight-only", "int4-weight-only", "fp8-dynamic"]
# What was measured: a model that benchsuite steps, a user's script, an imported trace, or a saved profile.
Kind = Literal["model", "script", "trace", "profile"]
Parallel = Literal["ddp", "fsdp"]
# The name of the benchmark of torch.distributed's collectives.
COLLECTIVES = "collectives"
TorchBenchLine = Literal["cpu_peak_mem", "gpu_peak_mem", "ttfb", "flops", "model_flops", "none"]
# Without --processes, and without --budget.
LEAST_PROCESSES, LONGEST_S = 3, 2.5


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings that change a model's work, apart from its test, device and batch size.

    Each has the meaning of the `run` flag of the same name.
    """

    precision: Precision = "fp32"
    compile: bool = False
    channels_last: bool = False
    weights: str = "auto"
    data: str = "auto"
    seed: int = 0
    compile_mode: CompileMode = "default"
    dynamic_shapes: bool = False
    backend: BackendName = "inductor"
    quantize: Quantization = "none"
    seq_len: int | None = None
    new_tokens: int | None = None
    compile_blocks: bool = False
    freeze: bool = False


# The values of the compiler's settings in eager mode.
EAGER: dict[str, Any] = {
    name: getattr(Options, name)
    for name in ("compile", "compile_mode", "backend", "dynamic_shapes", "compile_blocks", "freeze")
}


def significant_bits(precision: SeenPrecision, device_type: str) -> int:
    """The significand bits of the least precise dtype that it uses, up to those of fp32."""
    if precision in ("fp64", "fp32") or (precision == "torch_default" and device_type != "cuda"):
        return 24
    return 8 if precision.endswith("bf16") or (precision, device_type) == ("amp", "cpu") else 11


def default_precision(model: str, device: str) -> Precision:
    """Without --precision. torch's own defaults are fp32 on other devices, and in the collectives."""
    return "torch_default" if device.startswith("cuda") and model != COLLECTIVES else "fp32"


def compiler_settings(options: Options) -> dict[str, str | bool]:
    """The compiler settings that differ from their defaults."""
    chosen = {name: getattr(options, name) for name in EAGER if name != "compile"}
    return {name: value for name, value in chosen.items() if value != EAGER[name]}


def hides_layers(options: Options) -> bool:
    """Whether its compiled code is one row of the profile. Comparisons then name operators instead."""
    return options.compile and (options.backend == "aot_eager" or asks_for_cuda_graphs(options))


def asks_for_cuda_graphs(options: Options) -> bool:
    return options.backend == "cudagraph" or options.compile_mode in ("reduce-overhead", "max-autotune")


@dataclass(frozen=True, kw_only=True)
class RunSpec(Options):
    """What the user asked for. If `processes`, `warmup`, `steps`, `budget_s` or `threads` is null, the run chooses it.

    Unless `kind` is "model", the test, device, batch size and precision are those that were seen, or null.
    """

    model: str
    test: Test = "eval"
    device: str = "cpu"
    batch_size: int | None = 1
    precision: SeenPrecision | None = "fp32"  # type: ignore[assignment]
    processes: int | None = None
    warmup: int | None = None
    steps: int | None = None
    budget_s: float | None = None
    threads: int | None = None
    timeout_s: float = 1800.0
    env: dict[str, str] = field(default_factory=dict)
    profile: Literal["none", "layers", "operators"] = "layers"
    accuracy: bool = False
    # `--bs auto`. In a plan, `batch_size` is then the first size to try. In a result, it is the size that was found.
    auto_batch: bool = False
    stress_s: float | None = None
    # Which of TorchBench's optional lines are printed. Null means its default ones.
    metrics: list[TorchBenchLine] | None = None
    # The names of the profiler's optional passes.
    passes: list[str] = field(default_factory=list)
    models_dir: str | None = None
    kind: Kind = "model"
    # A script's own arguments.
    script_args: list[str] = field(default_factory=list)
    # True for a script without -t, until its test has been seen.
    auto_test: bool = False
    max_latency_ms: float | None = None
    # The ranks in all, the nodes that they are spread over, and how the model is wrapped. Null ranks: one process.
    ranks: int | None = None
    nodes: int = 1
    parallel: Parallel | None = None
    # With --each-node: the name of its node, or of several, separated by commas.
    node: str | None = None
    # The absolute paths under which the writes of the user's code are real.
    allow_writes: list[str] = field(default_factory=list)
    # The benchmark's name, from --label.
    benchmark: str | None = None
    # Of the user's own file: REPOSITORY:PATH, or its real path if it is in no repository.
    location: str | None = None
    # The folder of a [[run]], from the one in which the sweep was started.
    folder: str | None = None
    fused_optimizer: bool = False
    loader_workers: int | None = None
    pin_memory: bool = False
    cudnn_benchmark: bool = False
    # The --precision of a script. Its `precision` is what was then seen.
    applied_precision: Precision | None = None
    # The folder that gets a copy of the exported model.
    keep_export: str | None = None
    # The workers' Python, from --python.
    interpreter: str | None = None

    @property
    def least_processes(self) -> int:
        return self.processes or LEAST_PROCESSES

    @property
    def longest_s(self) -> float:
        """The limit for a process's warm-up, and for its measured steps."""
        return self.budget_s or LONGEST_S

    @property
    def ranks_per_node(self) -> int:
        return (self.ranks or 1) // self.nodes

    @property
    def global_batch_size(self) -> int | None:
        return self.batch_size and self.batch_size * (self.ranks or 1)

    @property
    def options(self) -> Options:
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)})

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def name(self) -> str:
        is_file = ".py:" in f"{self.model}:"
        return self.benchmark or (os.path.join(self.folder, self.model) if self.folder and is_file else self.model)  # noqa: PTH118

    @property
    def label(self) -> str:
        size = "auto" if self.auto_batch else self.batch_size
        parts = [self.name]
        if not self.auto_test:
            parts += [self.test, place_and_size(self.device, size, self.precision)]
            if self.backend in EXPORTERS:
                parts.append(self.backend)
            if self.quantize != "none":
                parts.append(self.quantize)
            if self.seq_len:
                parts.append(f"seq_len={self.seq_len}")
        if self.ranks:
            parts.append(f"ranks={self.ranks}")
        if self.nodes > 1:
            parts.append(f"nodes={self.nodes}")
        if self.parallel:
            parts.append(self.parallel)
        if self.node:
            parts.append(f"on {self.node}")
        return " ".join(parts)


def upgrade_spec(stored: object) -> None:
    """Change a stored spec in place. Release 0.1.0 had a key of its own for each of three passes."""
    if isinstance(stored, dict) and isinstance(passes := stored.get("passes", []), list):
        stored["passes"] = [*(name for name in ("stacks", "flow", "call_graph") if stored.pop(name, False)), *passes]


def place_and_size(device: str, batch_size: int | str | None, precision: str | None) -> str:
    """The end of a run's label, without the values that are not known."""
    return " ".join(filter(None, [device, f"bs={batch_size}" if batch_size else None, precision]))
