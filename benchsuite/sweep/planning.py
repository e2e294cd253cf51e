"""Turns settings into a plan, and refuses those that cannot work, before anything starts."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import chdir
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from benchsuite.analysis import environment
from benchsuite.analysis.environment import Benchmark
from benchsuite.errors import UsageError
from benchsuite.machine import cgroup, nvidia
from benchsuite.machine.commands import answer_of
from benchsuite.machine.libraries import version_of
from benchsuite.masking import masked_variables
from benchsuite.profiler.passes import PASSES
from benchsuite.results.comparison import THRESHOLD
from benchsuite.results.spec import COLLECTIVES, EAGER, EXPORTERS, RunSpec, Test
from benchsuite.settings.table import OF_ONE_RUN, SELECTION, SETTINGS, WORK, Settings
from benchsuite.sweep.plan import Axes, Entry, Plan, SlurmOptions, entries_of, plan_of
from benchsuite.versions.code import location_of, why_no_commit
from benchsuite.zoo import registry
from benchsuite.zoo.scripts import is_script

_OTHER_AXES = ("backend", "quantize", "threads", "seq_len", "new_tokens", "ranks", "parallel")
# Twice a model's, because some of a script's work comes in few steps.
SCRIPT_BUDGET_S = 5.0
_FOR_SCRIPTS = ("device", "test", "bs", "models_dir", "script_args", "ranks", "nodes")
# A script gets these only if they are given for it, and not from benchsuite.toml or from the rest of a sweep file.
_APPLIED_TO_SCRIPTS = (
    *EAGER,
    *("inductor", "torchdynamo", "precision", "amp", "channels_last", "cudnn_benchmark"),
    *("fused_optimizer", "loader_workers", "pin_memory"),
)
# Ranks on the CPU can share cores, which is enough to try a job out. The run then has a warning.
MOST_RANKS_PER_CORE = 4


def plan_runs(settings: Settings, given: Settings) -> Plan:
    """`given` has the flags and the sweep file, without the defaults from benchsuite.toml."""
    entries = []
    if selectors_in(settings) or not settings.get("runs"):
        models = models_of(settings)
        if settings.get("benchmark") and len(models) > 1:
            raise UsageError("--label names one benchmark. To name several, give each a [[run]] in a sweep file.")
        entries += entries_for(models, settings, given)
    for run in settings.get("runs", ()):
        if not {*run["models"], run.get("benchmark")} & {*settings.get("skip", ())}:
            entries += _entries_of_run(run, settings, among_others=bool(entries) or len(settings["runs"]) > 1)
    if not entries:
        raise UsageError("--skip leaves no model.")
    _check_names(entries)
    if settings.get("keep_export"):
        if len(entries) > 1 or entries[0].spec.backend not in EXPORTERS:
            raise UsageError(f"--keep-export is for one run with --backend {', '.join(EXPORTERS)}.")
        check_export_folder(entries[0].spec)
    for file in {entry.model_file for entry in entries} if settings.get("baseline") else ():
        if file and (cause := why_no_commit(Path(file))):
            raise UsageError(f"--baseline needs the model's commits, but {cause}")
    plan = plan_of(entries, slurm_of(settings, given))
    check_ranks(plan.entries, on_slurm=plan.slurm is not None)
    if plan.slurm and plan.slurm.each_node:
        from benchsuite.sweep.each_node import on_each_node

        plan = on_each_node(plan)
    if not settings.get("baseline") and (unused := {"threshold", "fail_on"} & given.keys()):
        flag = SETTINGS[min(unused)].flag
        raise UsageError(f"{flag} is for a comparison. Add --baseline PATH or --baseline latest.")
    return replace(
        plan,
        tags=tags_of(settings),
        fail_on=tuple(settings.get("fail_on", plan.fail_on)),
        baseline=settings.get("baseline"),
        threshold=float(settings.get("threshold", THRESHOLD)),
    )


def tags_of(settings: Settings) -> dict[str, str]:
    return masked_variables(settings.get("tag", {}))


def check_export_folder(spec: RunSpec) -> None:
    if spec.keep_export and os.path.lexists(spec.keep_export):
        raise UsageError(f"--keep-export: {spec.keep_export} exists already. Name a new folder.")


def entries_for(
    models: Sequence[str], settings: Settings, given: Settings, *, needs_install: bool = True
) -> list[Entry]:
    settings = for_scripts(models, settings, given)
    axes = replace(axes_of(models, settings, ["eval"] if settings.get("models") else []), needs_install=needs_install)
    return entries_of(axes, template_of(settings), has_timeout="timeout_s" in settings)


def _entries_of_run(run: Settings, shared: Settings, *, among_others: bool) -> list[Entry]:
    """Of the sweep's settings, a script takes only those that apply to it."""
    here, own = Path.cwd(), (*SELECTION, "benchmark", "script_args")
    common = {
        name: SETTINGS[name].relative_to(here, value)
        for name, value in shared.items()
        if name in OF_ONE_RUN and name not in own
    }
    settings = common | run | {"env": common.get("env", {}) | run.get("env", {})}
    folder = os.path.relpath(run["folder"])
    settings["folder"] = None if folder == "." else folder
    with chdir(run["folder"]):
        file = registry.user_file(model := run["models"][0])
        if among_others and file and not file.is_file():  # One renamed file must not stop the night's other runs.
            spec = replace(template_of(settings), model=model, location=location_of(file))
            if is_script(model):
                spec = replace(spec, kind="script", auto_test=True, batch_size=None, precision=None)
            return [Entry(spec=spec, cpus=1, memory_gb=1, minutes=1, failure=f"There is no file {file}.")]
        return entries_for(without(run["models"], [], models_dir_of(settings)), settings, run)


def _check_names(entries: Sequence[Entry]) -> None:
    """Two runs of one benchmark in a sweep would replace each other in every comparison."""
    seen: dict[object, RunSpec] = {}
    for spec in (entry.spec for entry in entries if entry.spec.benchmark):
        other = seen.setdefault((Benchmark.of(spec), environment.settings(spec)), spec)
        if (other.model, other.location, other.script_args) != (spec.model, spec.location, spec.script_args):
            raise UsageError(f"Two runs have the label {spec.benchmark!r}. Give each a label of its own.")


def models_dir_of(settings: Mapping[str, Any]) -> Path | None:
    return Path(settings["models_dir"]).expanduser().absolute() if settings.get("models_dir") else None


def without(models: Sequence[str], skipped: Sequence[str], models_dir: Path | None) -> list[str]:
    """Remove duplicates and skipped models. An unknown name is an error, also in `skipped`."""
    zoo = registry.names(models_dir)
    for name in (*models, *skipped):
        if name not in zoo:
            registry.metadata_of(name, models_dir)
    chosen = [name for name in dict.fromkeys(models) if name not in skipped]
    if not chosen:
        raise UsageError("--skip leaves no model.")
    return chosen


def fields_of(record: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in fields(record) if field.name in settings}


def axes_of(models: Sequence[str], settings: Mapping[str, Any], default_tests: Sequence[Test]) -> Axes:
    if "ranks" not in settings and (unused := {"nodes", "parallel"} & settings.keys()):
        raise UsageError(f"--{min(unused)} is for several ranks. Add --ranks N.")
    return Axes(
        models=models,
        tests=settings.get("test", ["train"] if "ranks" in settings else default_tests),
        devices=settings.get("device", ["cpu"]),
        batch_sizes=settings.get("bs", []),
        precisions=settings.get("precision", [None]),
        models_dir=models_dir_of(settings),
        others={name: settings[name] for name in _OTHER_AXES if name in settings},
    )


@cache
def _interpreter(name: str, folder: Path) -> str:
    """Symbolic links are not resolved, because a virtual environment's Python is a link."""
    path = Path(name).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path if "/" not in name else folder / path)
    if found is None:
        raise UsageError(f"--python: there is no interpreter {name}.")
    if answer_of(str(found), "-c", "import sys; print(sys.version_info >= (3, 11))") != "True":
        raise UsageError(f"--python: {found} is not Python 3.11 or newer.")
    return str(Path(found).absolute())


def template_of(settings: Mapping[str, Any]) -> RunSpec:
    """The settings that all runs of a sweep share."""
    shared = {key: value for key, value in settings.items() if key not in ("test", "device", "precision", *_OTHER_AXES)}
    shared["profile"] = {None: "layers", True: "operators", False: "none"}[settings.get("profile")]
    shared["passes"] = optional = [each.name for each in PASSES if each.optional and settings.get(each.name)]
    shared["allow_writes"] = [str(Path(path).expanduser().absolute()) for path in settings.get("allow_writes", ())]
    shared["keep_export"] = settings.get("keep_export") and str(Path(settings["keep_export"]).expanduser().absolute())
    if shared.get("interpreter"):
        if "build" in settings and ("rev" in settings or "good" in settings):
            raise UsageError("--build makes an environment of its own, so it cannot go with --python.")
        shared["interpreter"] = _interpreter(shared["interpreter"], Path.cwd())
    template = RunSpec(**fields_of(RunSpec, shared | {"model": ""}))
    backends = settings.get("backend", ["inductor"])
    if "inductor" not in backends and template.compile_mode != "default":
        raise UsageError(f"{template.compile_mode} is a mode of inductor, and cannot go with --backend {backends[0]}.")
    if template.profile == "none" and {"flops", "model_flops"} & set(template.metrics or ()):
        raise UsageError("--metrics: FLOPs are counted by the profile, so they cannot go with --no-profile.")
    if optional and template.profile == "none":
        raise UsageError(
            f"--{optional[0].replace('_', '-')} is a pass of the profile, so it cannot go with --no-profile."
        )
    return template


def passes_for_views(settings: Mapping[str, Any]) -> dict[str, bool]:
    """The settings that a run needs for the views that were asked for."""
    view, advise = settings.get("view"), settings.get("advise")
    needs = {
        "profile": advise or view == "operator",
        "stacks": advise or view in ("operator", "line", "stack"),
        "flow": view == "flow",
    }
    return {name: True for name, needed in needs.items() if needed}


def selectors_in(settings: Mapping[str, Any]) -> list[str]:
    return [key for key in SELECTION if settings.get(key)]


def models_of(settings: Mapping[str, Any]) -> list[str]:
    if len(selectors_in(settings)) != 1:
        raise UsageError("Name one or more models, or give --all, or --suite NAME. --list shows the zoo.")
    private = models_dir_of(settings)
    named = settings.get("models") or (
        registry.names(private) if settings.get("all") else registry.suite(settings["suite"], private)
    )
    of_runs = {name for run in settings.get("runs", ()) for name in (*run["models"], run.get("benchmark"))}
    return without(named, [name for name in settings.get("skip", []) if name in named or name not in of_runs], private)


def slurm_of(settings: Mapping[str, Any], given: Mapping[str, Any]) -> SlurmOptions | None:
    """`given` does not have the defaults from benchsuite.toml."""
    if settings.get("slurm"):
        if settings.get("nodelist") and not settings.get("each_node"):
            raise UsageError("--nodelist is for --each-node. For one job on chosen nodes, use --sbatch nodelist=NODES.")
        return SlurmOptions(**fields_of(SlurmOptions, settings))
    unused = [*fields_of(SlurmOptions, given), *({"wait"} & given.keys())]
    if unused and given.get("slurm") is not False:
        flag = "--no-wait" if unused[0] == "wait" else SETTINGS[unused[0]].flag
        raise UsageError(f"{flag} is for Slurm jobs. Add --slurm, or leave it out to run on this machine.")
    return None


def for_scripts(models: Sequence[str], settings: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """The settings of these models. Of benchsuite.toml, a script takes only what applies to it."""
    scripts = list(filter(is_script, models))
    if not scripts:
        if settings.get("script_args"):
            raise UsageError(f"Arguments after `--` are for a script, and {models[0]} is not one.")
        return dict(settings)
    if len(scripts) < len(models):
        other = next(model for model in models if not is_script(model))
        raise UsageError(f"Run {scripts[0]} and {other} apart. The script's own arguments go after `--`.")
    refused = [*(setting.name for setting in WORK if setting.name not in (*_FOR_SCRIPTS, *_APPLIED_TO_SCRIPTS))]
    refused.append("accuracy")
    if name := next(filter(given.get, refused), None):
        flag = SETTINGS[name].flag
        raise UsageError(f"{flag} is not for a script. The script's own arguments go after `--`.")
    if "auto" in given.get("bs", ()):
        raise UsageError("--bs auto is not for a script. For a script, --bs only states the samples in a step.")
    if exporters := {*given.get("backend", ())} & {*EXPORTERS}:
        raise UsageError(f"A script's model cannot be exported to {min(exporters)}. Give it as FILE.py:FUNCTION.")
    if casts := {*given.get("precision", ())} - {"fp32", "tf32", "amp", "amp_bf16", "amp_fp16"}:
        raise UsageError(f"--precision {min(casts)} is not for a script. Use amp_bf16, amp_fp16, tf32 or fp32.")
    implied = (name for setting in WORK if given.get(setting.name) for name in setting.implies)
    dropped = {*refused, *({"test", "bs", *_APPLIED_TO_SCRIPTS} - {*given, *implied})}
    return {"test": [], "budget_s": SCRIPT_BUDGET_S} | {
        name: value for name, value in settings.items() if name not in dropped
    }


def one_entry(model: str, settings: Mapping[str, Any], given: Mapping[str, Any], who: str) -> Entry:
    """The run of one model in pairs. `given` lacks the defaults from benchsuite.toml. `who` names it in an error."""
    settings = for_scripts([model], settings, given)
    axes = axes_of([model], settings, ["eval"])
    entries = entries_of(axes, template_of(settings), has_timeout="timeout_s" in settings)
    if len(entries) > 1:
        raise UsageError(f"{who} is {len(entries)} runs. Give it one test, device, batch, precision and back end.")
    if entries[0].spec.auto_batch:
        raise UsageError("Pairs need a number for --bs: both sides are in memory at once. `run --bs auto` finds one.")
    return entries[0]


def _check_settings(spec: RunSpec) -> None:
    if spec.device not in ("cpu", "cuda"):
        raise UsageError(f"Ranks need -d cpu or -d cuda, not {spec.device}. CUDA_VISIBLE_DEVICES chooses their GPUs.")
    if spec.model == COLLECTIVES and spec.ranks == 1:
        raise UsageError("collectives needs at least 2 ranks.")
    if spec.kind == "model" and spec.model != COLLECTIVES and spec.test != "train":
        raise UsageError("--ranks is for -t train. In eval, the ranks would have nothing to exchange.")
    if spec.auto_batch or spec.accuracy:
        raise UsageError(f"{'--bs auto' if spec.auto_batch else '--accuracy'} cannot go with ranks. Use it without.")


def _check_machine(spec: RunSpec) -> None:
    ranks = spec.ranks_per_node
    if spec.nodes > 1:
        raise UsageError(f"--nodes {spec.nodes} needs a Slurm cluster. Use `run` or `ab` with --slurm.")
    # nvidia-smi cannot count AMD's GPUs. A rank that finds none says so.
    is_rocm = "rocm" in (version_of("torch") or "") or Path("/dev/kfd").exists()
    if spec.device == "cuda" and not is_rocm and ranks > (gpus := len(nvidia.visible(spec.env))):
        raise UsageError(f"{ranks} rank(s) need as many GPUs, and this machine shows {gpus}. Use fewer, or --slurm.")
    if spec.device == "cpu" and ranks > MOST_RANKS_PER_CORE * max(cores := cgroup.usable_cores(), 1):
        raise UsageError(
            f"{ranks:,} ranks are too many for {cores:g} core(s). The limit is {MOST_RANKS_PER_CORE} for each."
        )


def check_ranks(entries: Iterable[Entry], *, on_slurm: bool) -> None:
    """Slurm itself checks a job's request against its nodes."""
    for spec in (entry.spec for entry in entries if entry.spec.ranks):
        _check_settings(spec)
        if not on_slurm:
            _check_machine(spec)
