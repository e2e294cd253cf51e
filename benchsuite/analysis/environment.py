"""What identifies a benchmark, and the facts of a result that decide which others it can be compared with.

`Benchmark.of` is the only place that gives a run its benchmark. `Key` and `Series` add to it, and all code that
groups or matches results uses one of these three.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchsuite.results.comparison import Difference
from benchsuite.results.masked import masked_spec
from benchsuite.results.result import Result, Source
from benchsuite.results.spec import RunSpec, SeenPrecision, Test
from benchsuite.runner.loop import LEAST_STEPS
from benchsuite.settings.table import SETTINGS, Role

Facts = dict[str, str]
_DEFAULTS = RunSpec(model="")
# Facts that follow from the code and the packages, or that change without a change of any machine.
_OF_CODE = (
    "commit",
    "torch commit",
    "cuda",
    "hip",
    "cudnn",
    "nccl",
    "benchsuite",
    "benchsuite commit",
    "host",
    "batch size",
    "precision",
)
# A date, perhaps with a time of day, in a script's argument.
_DATE = re.compile(
    r"(?<!\d)20\d\d([-_./]?)(0[1-9]|1[0-2])\1(0[1-9]|[12]\d|3[01])([-_T.]?\d\d([-_:.]?\d\d){1,2})?(?!\d)"
)
# An argument that says where a script writes, or what it calls its run.
_OUTPUT = re.compile(
    r"-*([\w.-]*[._-])?(outf?|output|o|((out|output|save|log|logging|work|exp|experiment|results?)[._-]?(dir|path|folder|root|file))"
    r"|(run|exp|experiment)[._-]?(name|id)|(ckpt|checkpoint)[._-]?dir)"
)
# In `Benchmark.location`, this starts the name as it was typed. Release 0.1.0 stored no more than that.
_AS_TYPED = "?"


class Benchmark(NamedTuple):
    """Runs with the same values in these fields belong to one benchmark."""

    model: str
    test: Test
    device: str
    batch_size: int | None
    precision: SeenPrecision | None
    compile: bool
    channels_last: bool
    # Where the user's own file is, and a script's arguments. With --label, these do not count.
    location: str = ""
    arguments: str = ""

    @property
    def order(self) -> "Benchmark":
        """A key for sorting, which has no None."""
        return self._replace(batch_size=self.batch_size or 0, precision=self.precision or "fp32")

    @property
    def on_any_gpu(self) -> "Benchmark":
        """Without the device's index."""
        return self._replace(device=self.device.partition(":")[0])

    @property
    def work(self) -> "Benchmark":
        """Only the fields in which two runs must agree to be compared."""
        return self.on_any_gpu._replace(compile=False, channels_last=False, location="", arguments="")

    @property
    def as_fields(self) -> dict[str, Any]:
        """The fields of a `Comparison`."""
        return {name: value for name, value in self._asdict().items() if name not in ("location", "arguments")}

    @classmethod
    def shown(cls, spec: RunSpec) -> "Benchmark":
        """As tables show it: with the name that was typed, and with what a script was seen to do."""
        name = spec.benchmark or (os.path.normpath(spec.name) if _is_file(spec) else spec.model)
        return cls(name, spec.test, spec.device, spec.batch_size, spec.precision, spec.compile, spec.channels_last)

    @classmethod
    def of(cls, spec: RunSpec) -> "Benchmark":
        benchmark = cls.shown(spec)
        if spec.kind == "script":  # These are observations.
            benchmark = benchmark._replace(batch_size=None, precision=None, arguments=_arguments(spec))
        if spec.benchmark or not (_is_file(spec) or spec.location):
            return benchmark
        return benchmark._replace(model=Path(spec.model).name, location=spec.location or _AS_TYPED + benchmark.model)


def _is_file(spec: RunSpec) -> bool:
    return ".py:" in f"{spec.model}:"


def _arguments(spec: RunSpec) -> str:
    """The arguments that decide a script's benchmark. Dates and the places of its outputs change every night."""
    words, is_output = [], False
    for word in [] if spec.benchmark else masked_spec(spec).script_args:
        name, equals, value = word.partition("=")
        if equals and _OUTPUT.fullmatch(name) and not value.isdigit():
            words.append(f"{name}=OUTPUT")
        else:
            words.append("OUTPUT" if is_output and not (word.startswith("-") or word.isdigit()) else word)
        is_output = word.startswith("-") and bool(_OUTPUT.fullmatch(word))
    return shlex.join(_DATE.sub("DATE", word) for word in words)


class Key(NamedTuple):
    """Runs with the same key repeat one another, so the later one replaces the earlier one."""

    benchmark: Benchmark
    hardware: tuple[tuple[str, str], ...]
    settings: str

    @classmethod
    def of(cls, result: Result) -> "Key":
        return cls(Benchmark.of(result.spec), tuple(hardware(result).items()), settings(result.spec))


class Series(NamedTuple):
    """Runs of one series can be compared with each other. GPUs of one kind share a series."""

    benchmark: Benchmark
    hardware: Facts
    workload: Facts

    @classmethod
    def of(cls, result: Result) -> "Series":
        return cls(Benchmark.of(result.spec).on_any_gpu, hardware(result), workload(result))

    def agrees_with(self, other: "Series") -> bool:
        return agree(self.hardware, other.hardware) and agree(self.workload, other.workload)


def former_benchmark(spec: RunSpec) -> Benchmark:
    """The benchmark that this run would have been in a release that stored no location."""
    return Benchmark.of(replace(spec, location=None)).on_any_gpu


def in_mean(result: Result) -> Result:
    return replace(result, timing=result.timing and replace(result.timing, statistic="mean"))


def uses_mean(result: Result) -> bool:
    """A script of release 0.1.0 has its mean too."""
    return bool(result.timing and (result.timing.statistic == "mean" or result.spec.kind != "model"))


def are_comparable(old: Result, new: Result) -> bool:
    return workload(old) == workload(new) and hardware(old) == hardware(new)


def changed_settings(spec: RunSpec, *roles: Role) -> dict[str, Any]:
    """The settings with these roles that differ from their defaults, in the order of the table of settings."""
    values = {name: getattr(spec, name) for name, setting in SETTINGS.items() if setting.role in roles}
    return {name: value for name, value in values.items() if value != getattr(_DEFAULTS, name)}


def _beyond_benchmark(spec: RunSpec, *roles: Role) -> dict[str, Any]:
    chosen = {name: value for name, value in changed_settings(spec, *roles).items() if name not in Benchmark._fields}
    if spec.node and "speed" in roles:
        chosen["node"] = spec.node
    if spec.applied_precision and "speed" in roles:
        chosen["applied_precision"] = spec.applied_precision
    if chosen.pop("script_args", None) and (arguments := _arguments(spec)):
        chosen["script_args"] = arguments
    return chosen


def settings(spec: RunSpec) -> str:
    """The user's settings that are not part of `Benchmark`. Comparisons store this text, so keep its order."""
    chosen = _beyond_benchmark(masked_spec(spec), "work", "speed")
    env = sorted(chosen.pop("env", {}).items())
    threads_first = sorted(chosen.items(), key=lambda item: item[0] != "threads")
    return " ".join(f"{name}={value}" for name, value in (*threads_first, *env))


def _known(facts: Mapping[str, object]) -> Facts:
    return {name: str(value) for name, value in facts.items() if value is not None}


def workload(result: Result) -> Facts:
    """The work that a step does. Tensor values matter too, because they affect sparsity, routing and denormals."""
    benchmark = Benchmark.of(result.spec)
    return _known(
        {
            # The name of a trace is that of its file.
            "model": None if result.spec.kind == "trace" else benchmark.model,
            "kind": None if result.spec.kind == "model" else result.spec.kind,
            "test": benchmark.test,
            "batch size": benchmark.batch_size,
            "precision": benchmark.precision,
            "workload version": result.workload_version,
            "weights": result.weights,
            "data": result.data,
            **_beyond_benchmark(result.spec, "work"),
        }
    )


def hardware(result: Result) -> Facts:
    """The kind of machine. Nodes of one kind are interchangeable, so the host name is left out."""
    machine = result.machine
    if machine is None:
        return _known({"device": result.imported and result.imported.device_name})
    device = machine.device_name or (None if result.spec.device_type == "cpu" else result.spec.device_type)
    return _known({"device": device, "cpu": machine.cpu, "cores": machine.logical_cores})


def is_unseen(spec: RunSpec) -> bool:
    """Whether the user's code has yet to show its test or its batch size, as when it failed early."""
    if spec.kind == "model":
        return spec.batch_size is None
    return spec.kind == "script" and spec.auto_test


def knows_machine(result: Result) -> bool:
    """False if the run failed before its worker described the machine."""
    return bool(result.timing or (result.machine and result.machine.threads))


def hardware_name(facts: Facts) -> str:
    host = f"{facts.get('cpu', 'unknown CPU')} × {facts.get('cores', '?')}"
    return f"{facts['device']} on {host}" if "device" in facts else host


def commit_of(source: Source | None) -> str | None:
    if source is None:
        return None
    return f"{source.commit[:12]}-dirty" if source.dirty else source.commit[:12]


def is_quick(spec: RunSpec) -> bool:
    """Whether it measures too little to be a baseline."""
    return spec.processes == 1 or (spec.steps or LEAST_STEPS) < LEAST_STEPS


def effort(spec: RunSpec) -> str:
    return f"{spec.least_processes} {spec.steps or spec.longest_s} {spec.warmup} {spec.profile == 'none'}"


def _may_change_speed(variable: str, spec: RunSpec) -> bool:
    """Slurm gives each job other visible devices, of the same kind."""
    if "NCCL_" in variable:
        return bool(spec.ranks)
    return not variable.endswith("_VISIBLE_DEVICES")


def environment(result: Result) -> Facts:
    """What may change the speed of the same work on the same kind of machine, the likeliest cause first."""
    spec, machine = masked_spec(result.spec), result.machine
    # The machine's record has the threads and variables that were really used.
    chosen = {name: value for name, value in _beyond_benchmark(spec, "speed").items() if name not in ("threads", "env")}
    facts: dict[str, object] = {"compile": spec.compile, **chosen, "channels-last": spec.channels_last}
    if spec.kind == "script":
        facts |= {"batch size": spec.batch_size, "precision": spec.precision}
        if spec.benchmark:
            facts["script_args"] = _arguments(replace(spec, benchmark=None)) or None
    if machine:
        build, commit = machine.torch_build or {}, commit_of(result.source) or ""
        drivers = {gpu.driver for gpu in machine.gpus or []} if spec.device_type == "cuda" else ()
        inherited = {name: value for name, value in machine.env.items() if _may_change_speed(name, spec)}
        facts |= machine.packages or {}
        facts |= {
            # For a model of the zoo, this is benchsuite's commit.
            "commit": None if (machine.git_commit or "").startswith(commit[:12]) else commit,
            "torch commit": build.get("git_version"),
            "driver": ", ".join(sorted(drivers)) or None,
            "cuda": build.get("cuda"),
            "hip": build.get("hip"),
            "cudnn": build.get("cudnn"),
            "nccl": build.get("nccl") if spec.ranks else None,
            "threads": machine.threads,
            "interop threads": machine.interop_threads,
            "usable cores": machine.affinity and len(machine.affinity),
            "cpu quota": machine.cpu_quota_cores,
            "cpu capability": build.get("cpu_capability"),
            "python": machine.python,
            "os": machine.os,
            **(machine.switches or {}),
            **{f"${name}": value for name, value in (inherited | spec.env).items()},
        }
    facts |= {
        "weights source": result.weights_source if result.weights_source != spec.model else None,
        "data source": result.data_source if result.data_source != spec.model else None,
        **{name: getattr(spec, name) for name, setting in SETTINGS.items() if setting.role == "listed"},
        "benchsuite": result.benchsuite_version,
        "benchsuite commit": machine and machine.git_commit,
        "host": machine and ((machine.slurm and machine.slurm.node) or machine.hostname),
    }
    return _known(facts)


def beyond_code(old: Result, new: Result) -> list[Difference]:
    """The differences in the environment that pairs cannot show, because both their sides run tonight."""
    packages = {name for result in (old, new) if result.machine for name in result.machine.packages or ()}
    return [fact for fact in differences(environment(old), environment(new)) if fact.name not in {*packages, *_OF_CODE}]


def all_facts(result: Result) -> Facts:
    return workload(result) | hardware(result) | environment(result)


def differences(old: Facts, new: Facts) -> list[Difference]:
    names = (name for name in old | new if old.get(name) != new.get(name))
    return [Difference(name=name, old=old.get(name), new=new.get(name)) for name in names]


def agree(one: Facts, other: Facts) -> bool:
    """Whether the facts that both have are equal. A run that failed early has fewer facts."""
    return all(other.get(name, value) == value for name, value in one.items())


def telling_apart(descriptions: Sequence[Sequence[str]]) -> list[str]:
    """For each description, the phrases that are not in all descriptions."""
    shared = set(descriptions[0]).intersection(*descriptions)
    return [", ".join(phrase for phrase in phrases if phrase not in shared) for phrases in descriptions]
