"""The `benchsuite ab` commands that would test a finding."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, fields

from benchsuite.results.spec import Options, RunSpec, asks_for_cuda_graphs, default_precision

UNKNOWN_MODEL = "FILE.py:FUNCTION"
CHANGED_MODEL = "CHANGED.py:FUNCTION"
_SHORT_FLAGS = {"device": "-d", "test": "-t", "batch_size": "--bs"}
_SETTINGS = (*(field.name for field in fields(Options)), "threads", "models_dir", "ranks", "nodes", "parallel")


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
        yield from ["--slurm"] * (spec.nodes > 1)
        for name, value in spec.env.items():
            yield f"--env={name}={value}"

    def with_flags(self, flags: str) -> str:
        if self.spec.kind == "trace":
            return "benchsuite compare OLD.json NEW.json"
        if self.spec.kind == "script":
            # A script runs as it is, so most changes are made in its code.
            side = f"--b={shlex.quote(flags)}" if flags.startswith("--threads") else "--a='--rev HEAD'"
            arguments = f" -- {shlex.join(self.spec.script_args)}" * bool(self.spec.script_args)
            words = ["benchsuite", "ab", self.spec.model, "-d", self.spec.device]
            words += [f"--ranks={self.spec.ranks}"] * bool(self.spec.ranks)
            words += [f"--nodes={self.spec.nodes}", "--slurm"] * (self.spec.nodes > 1)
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
