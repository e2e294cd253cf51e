"""The input of every check: a profile, and the `benchsuite ab` commands that would test a finding."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TypeVar

from benchsuite.errors import UsageError
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.spec import Options, RunSpec, asks_for_cuda_graphs, default_precision

UNKNOWN_MODEL = "FILE.py:FUNCTION"
CHANGED_MODEL = "CHANGED.py:FUNCTION"
_SHORT_FLAGS = {"device": "-d", "test": "-t", "batch_size": "--bs"}
_SETTINGS = (*(field.name for field in fields(Options)), "threads", "models_dir", "ranks", "nodes", "parallel")
_T = TypeVar("_T")
MAX_EVIDENCE = 3
# A layer, operator or line is reported if it takes at least this share of the step, or of all operator time.
COSTLY_SHARE = 0.1


@dataclass(frozen=True)
class AbCommands:
    """Side A is always the run that was profiled."""

    spec: RunSpec

    def _settings(self) -> Iterator[str]:
        spec = self.spec
        for name, flag in _SHORT_FLAGS.items():
            if (name, spec.model) != ("batch_size", UNKNOWN_MODEL):
                yield from [flag, str(getattr(spec, name))]
        defaults = RunSpec(model=spec.model, precision=default_precision(spec.model, spec.device))
        for name in _SETTINGS:
            if (value := getattr(spec, name)) != getattr(defaults, name):
                yield f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        if spec.nodes > 1:
            yield "--slurm"
        for name, value in spec.env.items():
            yield f"--env={name}={value}"

    def with_flags(self, flags: str) -> str:
        if self.spec.kind == "trace":
            return "benchsuite compare OLD.json NEW.json"
        if self.spec.kind == "script":
            # A script runs as it is, so most changes are made in its code.
            side = f"--b={shlex.quote(flags)}" if flags.startswith("--threads") else "--a='--rev HEAD'"
            arguments = f" -- {shlex.join(self.spec.script_args)}" if self.spec.script_args else ""
            words = ["benchsuite", "ab", self.spec.model, "-d", self.spec.device]
            if self.spec.ranks:
                words.append(f"--ranks={self.spec.ranks}")
            if self.spec.nodes > 1:
                words += [f"--nodes={self.spec.nodes}", "--slurm"]
            return f"{shlex.join(words)} {side}{arguments}"
        return f"{shlex.join(['benchsuite', 'ab', self.spec.model, *self._settings()])} --b={shlex.quote(flags)}"

    def changed_code(self) -> str:
        return self.with_flags(f"--model {CHANGED_MODEL}")

    def compiled(self) -> str:
        """Try the next level of compilation."""
        if not self.spec.compile:
            return self.with_flags("--compile")
        if self.spec.backend == "inductor" and not self.spec.compile_mode.startswith("max-autotune"):
            return self.with_flags("--compile max-autotune")
        return self.changed_code()

    def graphed(self) -> str:
        """Try CUDA graphs, unless the run already uses them."""
        if asks_for_cuda_graphs(self.spec):
            return self.changed_code()
        return self.with_flags("--compile reduce-overhead")

    def other_layout(self) -> str:
        return self.with_flags("--no-channels-last" if self.spec.channels_last else "--channels-last")


def measured(value: _T | None) -> _T:
    if value is None:
        raise UsageError(
            "This profile lacks these values. `benchsuite.profile` and `run` measure them on CPU and CUDA."
        )
    return value


@dataclass(frozen=True)
class ProfiledRun:
    profile: ProfileRecord
    commands: AbCommands
    # The median of a run's clean steps, which is steadier than that of the few beside the profile.
    median_ms: float | None = None

    @property
    def on_host(self) -> bool:
        return self.profile.device == "cpu"

    @property
    def step_ms(self) -> float:
        """The time of a clean step if it is known, or else of a profiled step."""
        profile = self.profile
        if self.on_host and profile.data_ms and profile.slowdown:  # A median misses the waits that come in few steps.
            return profile.step_ms / profile.slowdown
        return self.median_ms or profile.clean_step_ms or profile.step_ms

    def without_slowdown(self, layers_ms: float) -> float:
        """The same share of `step_ms` as of the profiled step. Profiling does not change a kernel's time."""
        return layers_ms * self.step_ms / self.profile.step_ms if self.on_host else layers_ms

    def ms(self, layers_ms: float) -> str:
        return f"{self.without_slowdown(layers_ms):,.3f} ms"

    def part(self, layers_ms: float) -> str:
        return f"{self.ms(layers_ms)}, {self.without_slowdown(layers_ms) / self.step_ms:.0%} of the step"

    @property
    def idle_ms(self) -> float:
        """The device's idle time in a clean step. Profiling changes only the gaps, and not the kernels' times."""
        return max(self.step_ms - measured(self.profile.device_busy_ms), 0.0)

    @property
    def headroom_ms(self) -> float:
        """The most time that the whole model could save."""
        root = self.profile.layers[0]
        return self.without_slowdown(measured(root.total_ms) if root.headroom_ms is None else root.headroom_ms)
