"""A sweep's plan: every run that it will make, fixed before any of them starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import ceil, prod
from pathlib import Path
from typing import Any, Literal

from benchsuite.errors import UsageError, one_line
from benchsuite.machine.host import git_commit
from benchsuite.machine.libraries import version_of
from benchsuite.masking import masked, masked_variables, remember_variables
from benchsuite.pairing.ab_plan import AbPlan
from benchsuite.results.comparison import FAIL_ON, THRESHOLD, Regression
from benchsuite.results.masked import masked_spec
from benchsuite.results.result import Kept, Result, Source
from benchsuite.results.spec import COLLECTIVES, EAGER, LEAST_PROCESSES, Precision, RunSpec, Test, default_precision
from benchsuite.results.store import new_id, new_result, now
from benchsuite.sweep import memory
from benchsuite.versions.code import location_of
from benchsuite.zoo import assets, registry, scripts
from benchsuite.zoo.loading import pins
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.loading.metadata import OF_TORCHBENCH_MODEL, OF_USER_MODEL
from benchsuite.zoo.loading.sources import choose_data, choose_weights

MAX_ENTRIES = 100_000
COMPILE_MINUTES = 20
IMPORT_MINUTES = 5


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    """If a resource is None, each model's metadata decides. For any other None, Slurm's default applies."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus: str | None = None
    cpus: int | None = None
    mem: str | None = None
    time_s: int | None = None
    exclusive: bool = False
    array_parallelism: int | None = None
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, str] = field(default_factory=dict)
    deadline_s: int = 24 * 3600
    each_node: bool = False
    nodelist: str | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One run and its resources. If `unsupported` or `failure` is set, it is the reason, and the entry is not run."""

    spec: RunSpec
    cpus: int
    memory_gb: int
    minutes: int
    model_file: str | None = None
    unsupported: str | None = None
    # `memory_gb` is what a job requests. The run is not tried if its device has less than `need_gb`.
    need_gb: float | None = None
    failure: str | None = None
    # With --baseline latest: the file and the id of each result that may be its baseline.
    baselines: list[tuple[str, str]] = field(default_factory=list)
    # For a Slurm job: the model's code when the snapshot was taken.
    source: Source | None = None
    kept: Kept | None = None
    # If this is set, the entry is a comparison of `ab`, and `spec` is its side B.
    ab: AbPlan | None = None
    # For the user's own code, which may import from it or open files in it.
    working_folder: str | None = None
    # The least GPUs that its job asks for. To reach a chosen GPU, a job must have all those of its node.
    gpus: int = 0
    # The budget of `tune`, which follows the run.
    tune_s: float | None = None

    @property
    def runs(self) -> bool:
        return not (self.unsupported or self.failure)

    def known_result(self) -> Result | None:
        """The result of an entry that is not run."""
        if self.runs:
            return None
        return new_result(self.spec, "failed" if self.failure else "unsupported", self.failure or self.unsupported)

    @property
    def import_root(self) -> Path | None:
        """The folder that a user's model imports from: its file's folder, or --models-dir."""
        if self.model_file and self.spec.kind == "script":
            return scripts.import_root(self.spec.model, Path(self.model_file))
        return Path(self.model_file).parents[not registry.user_file(self.spec.model)] if self.model_file else None


@dataclass(frozen=True, kw_only=True)
class Plan:
    schema_version: Literal[1]
    id: str
    created_at: str
    entries: list[Entry]
    torch: str | None
    git_commit: str | None
    assets: str
    slurm: SlurmOptions | None
    # What to compare the results with, once they are all there: a path, or "latest".
    baseline: str | None = None
    threshold: float = THRESHOLD
    tags: dict[str, str] = field(default_factory=dict)
    fail_on: tuple[Regression, ...] = FAIL_ON

    @property
    def is_single_run(self) -> bool:
        """Its user waits for it, and it needs neither a comparison nor a report."""
        return len(self.entries) == 1 and not (self.slurm or self.baseline)


@dataclass(frozen=True, kw_only=True)
class Axes:
    """The plan has every combination. Empty `tests` or `batch_sizes`, and a precision of None, mean the defaults."""

    models: Sequence[str]
    tests: Sequence[Test] = ()
    devices: Sequence[str] = ("cpu",)
    batch_sizes: Sequence[int | Literal["auto"]] = ()
    precisions: Sequence[Precision | None] = (None,)
    models_dir: Path | None = None
    # The values of further fields of `RunSpec`. The back end may also be "eager".
    others: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # Whether an hf: model must be installed. A prediction fetches its config.json.
    needs_install: bool = True


def entries_of(axes: Axes, template: RunSpec, *, has_timeout: bool = False) -> list[Entry]:
    """`template` has every setting that is not in `axes`. `has_timeout` says that the user chose its timeout."""
    sizes = [axes.models, axes.tests or ("eval", "train"), axes.devices, axes.batch_sizes or [0], axes.precisions]
    sizes += axes.others.values()
    if prod(map(len, sizes)) > MAX_ENTRIES:
        raise UsageError(f"That is {prod(map(len, sizes)):,} runs. A sweep holds at most {MAX_ENTRIES:,}.")
    templates = [
        _with(template, dict(zip(axes.others, values, strict=True))) for values in product(*axes.others.values())
    ]
    entries = (_entries(model, axes, each, has_timeout=has_timeout) for model in axes.models for each in templates)
    most_ranks = max(axes.others.get("ranks", [1]))
    planned = [_on_ranks(entry, most_ranks) for some in entries for entry in some]
    # --parallel means nothing to the collectives, so its values would repeat them.
    repeated = {repr(entry): entry for entry in planned if entry.spec.model == COLLECTIVES}
    return [*(entry for entry in planned if entry.spec.model != COLLECTIVES), *repeated.values()]


def _on_ranks(entry: Entry, most_ranks: int) -> Entry:
    """With several numbers of ranks, the largest has all the nodes. Each other one fills as few nodes as it can."""
    spec = entry.spec
    if not spec.ranks:
        return entry
    nodes = ceil(spec.ranks * spec.nodes / max(most_ranks, spec.ranks))
    if spec.ranks % nodes:
        raise UsageError(f"--ranks {spec.ranks} cannot be divided equally among {nodes} nodes.")
    is_own = spec.kind == "script" or entry.model_file or spec.model == COLLECTIVES  # It may wrap its model itself.
    spec = replace(spec, nodes=nodes, parallel=spec.parallel or (None if is_own else "ddp"))
    on_cpu, each = spec.device_type == "cpu", spec.ranks_per_node
    return replace(
        entry,
        spec=spec,
        cpus=each * ((spec.threads or 1) if on_cpu and spec.kind == "model" else entry.cpus),
        memory_gb=each * entry.memory_gb,
        need_gb=entry.need_gb and entry.need_gb * (each if on_cpu and spec.parallel != "fsdp" else 1),
    )


def _with(template: RunSpec, values: dict[str, Any]) -> RunSpec:
    """Among several back ends, the compile mode is only inductor's."""
    if values.get("backend", "inductor") != "inductor":
        values["compile_mode"] = "default"
    if values.get("backend") == "eager":
        values |= EAGER
    return replace(template, **values)


def plan_of(entries: list[Entry], slurm: SlurmOptions | None) -> Plan:
    return Plan(
        schema_version=1,
        id=new_id(),
        created_at=now(),
        entries=entries,
        torch=version_of("torch"),
        git_commit=git_commit(assets.PACKAGE),
        assets=str(assets.home()),
        slurm=slurm,
    )


def _missing_source(model: str, needs: Needs, template: RunSpec) -> str | None:
    if template.weights == "pretrained" and needs.weights is None:
        return f"{model} has no pretrained weights."
    if template.data not in ("auto", "synthetic") and needs.dataset is None:
        return f"{model} makes its own inputs."
    return None


def _failed_entries(model: str, axes: Axes, template: RunSpec, cause: str) -> list[Entry]:
    """The model's own tests and batch sizes are unknown."""
    sizes = dict.fromkeys(1 if size == "auto" else size for size in axes.batch_sizes or [1])
    specs = (
        replace(
            template,
            model=model,
            test=test,
            device=device,
            precision=precision or default_precision(model, device),
            batch_size=size,
        )
        for test, device, precision, size in product(
            axes.tests or OF_USER_MODEL.tests, axes.devices, axes.precisions, sizes
        )
    )
    return [Entry(spec=spec, cpus=1, memory_gb=1, minutes=1, failure=cause) for spec in specs]


def _entries(model: str, axes: Axes, template: RunSpec, *, has_timeout: bool) -> list[Entry]:
    try:
        about, needs = registry.metadata_of(model, axes.models_dir), registry.needs_of(model, axes.models_dir)
    except (UsageError, OSError) as error:
        # One model with a broken file must not stop a sweep of many models. An unknown name is the user's mistake.
        if len(axes.models) == 1 or model not in registry.names(axes.models_dir):
            raise
        return _failed_entries(model, axes, template, one_line(error))
    file = registry.own_file(model, axes.models_dir)
    if file and not file.is_file():
        raise UsageError(f"There is no file {file}.")
    if file and registry.user_file(model):
        template = replace(template, location=location_of(file))
    if scripts.is_script(model):
        return _script_entries(model, file, axes, template, has_timeout=has_timeout)
    if model == COLLECTIVES:
        axes = replace(axes, tests=[], batch_sizes=[])
        template = replace(template, ranks=template.ranks or 2, parallel=None, profile="none")
    if model.startswith("hf:") and axes.needs_install:
        pins.require_config(model)
    resolved = replace(template, model=model)
    # One model without pretrained weights or a dataset must not stop a sweep of many models.
    missing = _missing_source(model, needs, template) if len(axes.models) > 1 else None
    if not missing:  # Resolve these now, so that an install during the sweep cannot change what later entries use.
        weights, data = choose_weights(template.weights, model, needs), choose_data(template.data, model, needs)
        resolved = replace(resolved, weights=weights.choice, data=data.choice)
    entries = []
    for test, device, precision in product(axes.tests or about.tests, axes.devices, axes.precisions):
        default_size = about.default_batch_size(test, device)
        for size in axes.batch_sizes or [0 if about is OF_TORCHBENCH_MODEL else default_size or 1]:
            first_size = (default_size or 1) if size == "auto" else size
            spec = replace(
                resolved,
                test=test,
                device=device,
                batch_size=first_size or None,
                auto_batch=size == "auto",
                precision=precision or default_precision(model, device),
            )
            entries.append(
                Entry(
                    spec=spec,
                    cpus=spec.threads or about.cpus,
                    memory_gb=memory.request_gb(spec, about),
                    need_gb=memory.need_gb(spec, about),
                    minutes=_minutes(spec, about.minutes * memory.growth(spec, about), has_timeout=has_timeout)
                    + ceil((spec.stress_s or 0) / 60),
                    model_file=str(file) if file else None,
                    working_folder=str(Path.cwd()) if file else None,
                    unsupported=missing or (None if default_size else f"{model} has no {test} test."),
                )
            )
    return entries


def _script_entries(model: str, file: Path | None, axes: Axes, template: RunSpec, *, has_timeout: bool) -> list[Entry]:
    """The script decides its own test, batch size and precision."""
    about, entries = OF_USER_MODEL, []
    tests: Sequence[Test | None] = axes.tests or [None]
    for test, device, size, precision in product(tests, axes.devices, axes.batch_sizes or [0], axes.precisions):
        labels: dict[str, Any] = {"test": test or "eval", "auto_test": test is None, "batch_size": size or None}
        labels["applied_precision"] = "amp_bf16" if precision == "amp" else precision  # It needs no GradScaler.
        spec = replace(template, model=model, kind="script", device=device, precision=None, **labels)
        entries.append(
            Entry(
                spec=spec,
                cpus=spec.threads or about.cpus,
                memory_gb=memory.request_gb(replace(spec, test="train", batch_size=None), about),
                minutes=_minutes(spec, about.minutes, has_timeout=has_timeout) + ceil((spec.stress_s or 0) / 60),
                model_file=str(file) if file else None,
                working_folder=str(Path.cwd()),
            )
        )
    return entries


def _minutes(spec: RunSpec, usual: int, *, has_timeout: bool) -> int:
    """The job's time limit. If the user set --timeout, it is a better estimate than the metadata."""
    if has_timeout or spec.auto_batch:
        return max(usual, ceil(spec.timeout_s / 60) + IMPORT_MINUTES)
    repeated = usual * (ceil(spec.least_processes / LEAST_PROCESSES) + spec.accuracy)
    return repeated + int(2 * spec.least_processes * spec.longest_s / 60) + (COMPILE_MINUTES if spec.compile else 0)


def masked_plan(plan: Plan) -> Plan:
    def masked_entry(entry: Entry) -> Entry:
        if ab := entry.ab:
            a, b = (replace(side, spec=masked_spec(side.spec)) for side in (ab.a, ab.b))
            entry = replace(entry, ab=replace(ab, a=a, b=b))
        return entry if (spec := masked_spec(entry.spec)) is entry.spec else replace(entry, spec=spec)

    if slurm := plan.slurm:
        remember_variables({"setup": "\n".join(slurm.setup)})
        slurm = replace(slurm, setup=list(map(masked, slurm.setup)), sbatch=masked_variables(slurm.sbatch))
    return replace(plan, entries=list(map(masked_entry, plan.entries)), slurm=slurm)
