"""The settings that shape a model's work, beyond its test, device and batch size."""

from dataclasses import dataclass

from benchsuite.results.spec import Backend, CompileMode, Precision


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each has the meaning of the `run` flag of the same name."""

    precision: Precision = "fp32"
    compile: bool = False
    channels_last: bool = False
    weights: str = "auto"
    data: str = "auto"
    seed: int = 0
    compile_mode: CompileMode = "default"
    dynamic_shapes: bool = False
    backend: Backend = "inductor"
