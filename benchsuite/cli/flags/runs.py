"""Turns settings into the runs that they describe."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchsuite.cli.flags.files import SELECTION
from benchsuite.cli.flags.scripts import for_scripts
from benchsuite.errors import UsageError
from benchsuite.profiler.passes import PASSES
from benchsuite.results.spec import RunSpec, Test
from benchsuite.settings.table import SETTINGS
from benchsuite.zoo import registry

if TYPE_CHECKING:
    from benchsuite.sweep.plan import Axes, Entry, SlurmOptions


_OTHER_AXES = ("backend", "quantize", "threads", "seq_len", "new_tokens", "ranks", "parallel")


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


def axes_of(models: Sequence[str], settings: Mapping[str, Any], default_tests: Sequence[Test]) -> "Axes":
    from benchsuite.sweep.plan import Axes

    for name in () if "ranks" in settings else {"nodes", "parallel"} & settings.keys():
        raise UsageError(f"--{name} is for several ranks. Add --ranks N.")
    return Axes(
        models=models,
        tests=settings.get("test", ["train"] if "ranks" in settings else default_tests),
        devices=settings.get("device", ["cpu"]),
        batch_sizes=settings.get("bs", []),
        precisions=settings.get("precision", [None]),
        models_dir=models_dir_of(settings),
        others={name: settings[name] for name in _OTHER_AXES if name in settings},
    )


def template_of(settings: Mapping[str, Any]) -> RunSpec:
    """The settings that all runs of a sweep share."""
    shared = {key: value for key, value in settings.items() if key not in ("test", "device", "precision", *_OTHER_AXES)}
    shared["profile"] = {None: "layers", True: "operators", False: "none"}[settings.get("profile")]
    optional = [each.name for each in PASSES if each.optional and settings.get(each.name)]
    shared["passes"] = [name for name in optional if not hasattr(RunSpec, name)]
    shared["allow_writes"] = [str(Path(path).expanduser().absolute()) for path in settings.get("allow_writes", ())]
    template = RunSpec(**fields_of(RunSpec, shared | {"model": ""}))
    backends = settings.get("backend", ["inductor"])
    if "inductor" not in backends and template.compile_mode != "default":
        raise UsageError(f"{template.compile_mode} is a mode of inductor, and cannot go with --backend {backends[0]}.")
    if template.profile == "none" and {"flops", "model_flops"} & set(template.metrics or ()):
        raise UsageError("--metrics: FLOPs are counted by the profile, so they cannot go with --no-profile.")
    for name in optional if template.profile == "none" else ():
        raise UsageError(f"--{name.replace('_', '-')} is a pass of the profile, so it cannot go with --no-profile.")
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
    return without(named, settings.get("skip", []), private)


def slurm_of(settings: Mapping[str, Any], given: Mapping[str, Any]) -> "SlurmOptions | None":
    """`given` does not have the defaults from benchsuite.toml."""
    from benchsuite.sweep.plan import SlurmOptions

    if settings.get("slurm"):
        if settings.get("nodelist") and not settings.get("each_node"):
            raise UsageError("--nodelist is for --each-node. For one job on chosen nodes, use --sbatch nodelist=NODES.")
        return SlurmOptions(**fields_of(SlurmOptions, settings))
    for key in () if given.get("slurm") is False else (*fields_of(SlurmOptions, given), *({"wait"} & given.keys())):
        flag = "--no-wait" if key == "wait" else SETTINGS[key].flag
        raise UsageError(f"{flag} is for Slurm jobs. Add --slurm, or leave it out to run on this machine.")
    return None


def one_entry(model: str, settings: Mapping[str, Any], given: Mapping[str, Any], who: str) -> "Entry":
    """The run of one model in pairs. `given` lacks the defaults from benchsuite.toml. `who` names it in an error."""
    from benchsuite.sweep.plan import make_plan

    settings = for_scripts([model], settings, given)
    axes = axes_of([model], settings, ["eval"])
    entries = make_plan(axes, template_of(settings), has_timeout="timeout_s" in settings).entries
    if len(entries) > 1:
        raise UsageError(f"{who} is {len(entries)} runs. Give it one test, device, batch, precision and back end.")
    if entries[0].spec.auto_batch:
        raise UsageError("Pairs need a number for --bs: both sides are in memory at once. `run --bs auto` finds one.")
    return entries[0]
