"""What a check is given, and what it finds."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TypeVar

from benchsuite.errors import UsageError
from benchsuite.results.profile import Layer, ProfileRecord
from benchsuite.results.result import Result
from benchsuite.results.spec import Options, RunSpec, default_precision

_T = TypeVar("_T")
MAX_EVIDENCE = 3
_SETTINGS = (
    *(field.name for field in fields(Options)),
    *("threads", "models_dir", "ranks", "nodes", "parallel"),
    *("fused_optimizer", "loader_workers", "pin_memory", "cudnn_benchmark"),
)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """`saves_ms` is the measured part of the step that the finding is about. A remedy usually saves a part of it.

    `how` has the lines that make the change without benchsuite. `command` measures it, if a command can.
    """

    kind: str
    title: str
    evidence: list[str]
    remedy: str
    saves_ms: float
    saves_bytes: int | None = None
    how: str | None = None
    command: str | None = None


@dataclass(frozen=True)
class Ranked:
    """`worth_ms` is a rough guess of what the remedy saves. It only chooses and orders the findings."""

    finding: Finding
    worth_ms: float


def measured(value: _T | None) -> _T:
    if value is None:
        raise UsageError(
            "This profile lacks these values. `benchsuite.profile` and `run` measure them on CPU and CUDA."
        )
    return value


def own_ms(layers: Iterable[Layer]) -> float:
    return sum(layer.self_ms or 0.0 for layer in layers)


def flags_of(spec: RunSpec) -> Iterator[str]:
    """The flags that repeat a run, without a script's arguments."""
    yield from ("-d", spec.device, "-t", spec.test)
    precision = spec.applied_precision if spec.kind == "script" else spec.precision
    if spec.kind == "model" and spec.batch_size:
        yield from ("--bs", str(spec.batch_size))
    if precision and (spec.kind == "script" or precision != default_precision(spec.model, spec.device)):
        yield f"--precision={precision}"
    for name in _SETTINGS:
        is_chosen = (value := getattr(spec, name)) != getattr(RunSpec, name)
        if is_chosen and name != "precision" and not (spec.kind == "script" and name in ("weights", "data")):
            yield f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
    if spec.nodes > 1:
        yield "--slurm"
    yield from (f"--env={name}={value}" for name, value in spec.env.items())


def command_line(verb: str, spec: RunSpec, *flags: str) -> str:
    arguments = ["--", *spec.script_args] if spec.script_args else []
    line = shlex.join(["benchsuite", verb, spec.model, *flags_of(spec), *flags, *arguments])
    return f"cd {shlex.quote(spec.folder)} && {line}" if spec.folder else line


@dataclass(frozen=True)
class ProfiledRun:
    """A profile that was made in Python has no `result`."""

    profile: ProfileRecord
    result: Result | None = None

    @property
    def spec(self) -> RunSpec:
        if self.result and self.result.spec.kind != "profile":
            return self.result.spec
        root, limits = self.profile.layers[0], self.profile.limits
        return RunSpec(
            model="",
            kind="profile",
            test="eval" if root.backward_ms is None and root.host_backward_ms is None else "train",
            device=self.profile.device,
            precision=default_precision("", self.profile.device) if limits and limits.dtype == "float32" else None,
        )

    @property
    def on_host(self) -> bool:
        return self.profile.device == "cpu"

    @property
    def is_compiled(self) -> bool:
        return self.spec.compile or any(layer.opaque == "compiled" or layer.compiled for layer in self.profile.layers)

    @property
    def step_ms(self) -> float:
        """The time of a clean step if it is known, or else of a profiled step."""
        timing = self.result and self.result.timing
        return timing.step_ms if timing else self.profile.clean_step_ms or self.profile.step_ms

    def clean_ms(self, profiled_ms: float) -> float:
        """The same share of `step_ms` as of the profiled step. Profiling does not change a kernel's time."""
        return min(profiled_ms * self.step_ms / self.profile.step_ms if self.on_host else profiled_ms, self.step_ms)

    def share(self, clean_ms: float) -> str:
        return f"{min(clean_ms / self.step_ms, 1):.0%} of the step"

    def time_in(self, *type_endings: str) -> float:
        return self.clean_ms(own_ms(layer for layer in self.profile.layers if layer.type.endswith(type_endings)))

    @property
    def idle_ms(self) -> float:
        """The device's idle time in a clean step. Profiling changes only the gaps, and not the kernels' times."""
        return max(self.step_ms - measured(self.profile.device_busy_ms), 0.0)

    def for_each_model(self, line: str) -> str:
        """Write a line about `model` with the names that a script has for its models."""
        script = self.result and self.result.script
        names = list(dict.fromkeys(script.models if script else ())) or ["model"]
        return "\n".join(line.replace("{model}", name) for name in names)

    def ab_command(self, flags: Sequence[str] = ()) -> str | None:
        """Without flags, it compares the user's edit with the last commit."""
        spec = self.spec
        if spec.kind in ("trace", "profile"):
            return None
        if flags:
            return command_line("ab", spec, f"--b={shlex.join(flags)}")
        is_in_repository = ":" in (spec.location or "")
        return command_line("ab", spec, "--a=--rev HEAD") if is_in_repository else None
