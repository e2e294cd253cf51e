"""Every setting of one run."""

from dataclasses import dataclass, field
from typing import Literal

Test = Literal["eval", "train"]
Precision = Literal["fp32", "tf32", "fp16", "bf16", "amp", "amp_fp16", "amp_bf16", "torch_default"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Backend = Literal["inductor", "cudagraph"]
Metric = Literal["cpu_peak_mem", "gpu_peak_mem", "ttfb", "flops", "model_flops", "none"]


def asks_for_cuda_graphs(backend: Backend, compile_mode: CompileMode) -> bool:
    return backend == "cudagraph" or compile_mode in ("reduce-overhead", "max-autotune")


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """What was asked for. Null for `warmup`, `steps` or `threads` leaves the number to the run."""

    model: str
    test: Test = "eval"
    device: str = "cpu"
    batch_size: int = 1
    precision: Precision = "fp32"
    compile: bool = False
    channels_last: bool = False
    weights: str = "auto"
    data: str = "auto"
    seed: int = 0
    processes: int = 3
    warmup: int | None = None
    steps: int | None = None
    budget_s: float = 2.5
    threads: int | None = None
    timeout_s: float = 1800.0
    env: dict[str, str] = field(default_factory=dict)
    profile: Literal["none", "layers", "operators"] = "layers"
    compile_mode: CompileMode = "default"
    dynamic_shapes: bool = False
    backend: Backend = "inductor"
    accuracy: bool = False
    # In a plan, `batch_size` is then where the search starts; in a result, what it found.
    auto_batch: bool = False
    stress_s: float | None = None
    # Which of TorchBench's optional lines are printed. Null means its default ones.
    metrics: list[Metric] | None = None
    # The profile's further passes.
    stacks: bool = False
    flow: bool = False
    call_graph: bool = False
    models_dir: str | None = None

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def compiling(self) -> dict[str, str | bool]:
        """The compiler's settings that are not the default ones."""
        names = ("compile_mode", "backend", "dynamic_shapes")
        return {name: getattr(self, name) for name in names if getattr(self, name) != getattr(RunSpec, name)}

    @property
    def label(self) -> str:
        size = "auto" if self.auto_batch else self.batch_size
        return f"{self.model} {self.test} {self.device} bs={size} {self.precision}"
