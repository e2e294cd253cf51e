"""The flags of `ab`, and the two sides that they describe."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING

from benchsuite.cli.flags import aliases
from benchsuite.cli.flags.aliases import with_module, with_script_args
from benchsuite.cli.flags.files import merged, site_settings
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.masking import masked_arguments
from benchsuite.settings import values
from benchsuite.settings.table import SETTINGS, SLURM, WORK, WORKERS, Setting, Settings
from benchsuite.sweep.planning import models_of, one_entry, selectors_in

if TYPE_CHECKING:
    from benchsuite.pairing.ab_plan import PlannedSide
    from benchsuite.sweep.plan import Entry
    from benchsuite.versions.choosing import Versions

BUDGET_S = 110
EXAMPLES = """
    ab resnet50 --b=--compile
    ab net.py:make --a="--rev main" --markdown comment.md
    ab --suite core -d cuda --slurm --b="--with torch==2.15.0"
"""
_ONLY_FOR_RUN = {"slurm", "wait", "each_node", "nodelist"}
REPO = Setting("--repo", "the git repository (default: the one that holds the model's file)", "DIR")
BUILD = Setting("--build", "a shell command that builds or installs each commit, in its checkout", "COMMAND")
FOR_BOTH = (
    *common(
        SETTINGS["models"],
        SETTINGS["suite"].but("smoke, core, large, or a domain"),
        Setting("--a", "flags for side A only", "FLAGS"),
        Setting("--b", "flags for side B only; the ratio is B's time divided by A's", "FLAGS"),
        SETTINGS["threshold"],
        SETTINGS["budget_s"].but(f"seconds for each model (default: {BUDGET_S})", dest="total_s"),
        SETTINGS["json"].but("also write the list of comparisons to this file"),
        Setting("--markdown", "also write them as Markdown, for a pull request", "FILE"),
    ),
    *(SETTINGS[name] for name in ("module", "junit", "fail_on", "skip")),
    SETTINGS["all"].but("every model of the zoo", common=False),
    Setting(
        "--processes", "exactly N pairs of processes (default: until the verdict is sure)", "N", values.whole(1, 1000)
    ),
    SETTINGS["steps"].but("steps per side in each pair (default: as many as take about two seconds)"),
    SETTINGS["results_dir"].but("where the log of a failed side is kept (default: results)"),
    SETTINGS["slurm"].but("measure each model in a Slurm job"),
    *(setting for setting in SLURM if setting.name not in _ONLY_FOR_RUN),
)
FOR_A_SIDE = (
    Setting("--rev", "run this git commit, branch or tag (default: your files as they are)", "REV", common=True),
    Setting(
        "--with",
        "use this version of a package",
        "NAME==VERSION",
        values.pin,
        action="append",
        dest="pins",
        common=True,
    ),
    Setting("--model", "use another model", "MODEL", common=True),
    REPO,
    BUILD,
    *WORK,
    *WORKERS,
    SETTINGS["profile"].but("also time the layers (default), or only the whole step", common=False),
)


def read_flags(arguments: Sequence[str]) -> Settings:
    """argparse would read the value in `--b --compile` as a separate flag."""
    words = iter(with_script_args(arguments))
    joined = [f"{word}={next(words, '')}" if word in ("--a", "--b") else word for word in words]
    groups = {"the comparison": FOR_BOTH, "for both sides, or for one side inside --a or --b": FOR_A_SIDE}
    parser = Parser("ab", 'MODEL ... [flags] --a="FLAGS" --b="FLAGS" [-- ARGS]', EXAMPLES, groups)
    return with_module(parser.read(list(aliases.spelled_out(joined))))


def _own_flags(name: str, text: str) -> Settings:
    for_both = {"-h", "--help", "--help-all", *(setting.flag for setting in FOR_BOTH if setting.long_flags)}
    try:
        words = list(aliases.spelled_out(with_script_args(shlex.split(text), always=True)))
        for flag in (word.partition("=")[0] for word in words):
            if flag in for_both:
                raise UsageError(f"{flag} is for the whole comparison, so it goes outside --{name}.")
        return Parser("ab", "", "", {"": FOR_A_SIDE}).read(words)
    except ValueError as error:
        raise UsageError(f"--{name}: {error}") from None


def site_defaults() -> Settings:
    """benchsuite.toml is written for `run`, where settings such as `steps` mean something else."""
    wanted = {"results_dir", "threshold", "fail_on", *(setting.name for setting in (*FOR_A_SIDE, *SLURM))}
    return {name: value for name, value in site_settings().items() if name in wanted - _ONLY_FOR_RUN}


class _Choice:
    """One side of one model's comparison. Nothing is installed or checked out yet."""

    def __init__(self, name: str, model: str | None, flags: Settings) -> None:
        from benchsuite.versions import git
        from benchsuite.versions.choosing import Version, repository_for

        own = _own_flags(name, flags.get(name, ""))
        settings = merged(site_defaults(), flags, own)
        if not (model := settings.get("model") or model):
            raise UsageError(f"Name a model, or give one with --model in --{name}.")
        settings["script_args"] = [*flags.get("script_args", ()), *own.get("script_args", ())]
        self.entry = one_entry(model, settings, flags | own, f"Side {name.upper()}")
        words = shlex.split(flags.get(name, ""))
        self._flags = flags.get(name, "") if masked_arguments(words) == words else shlex.join(masked_arguments(words))
        pins = {pin.partition("==")[0].lower(): pin for pin in (*flags.get("pins", ()), *own.get("pins", ()))}
        python = self.entry.spec.interpreter
        self.version: Version = Version(pins=tuple(pins.values()), python=python)
        if "rev" in settings:
            top = repository_for(model, self.entry.model_file, settings.get("repo"))
            commit = git.resolve(top, settings["rev"])
            self.version = replace(self.version, repository=top, commit=commit, build=settings.get("build"))
        for key in () if "rev" in settings else {"repo", "build"} & own.keys():
            raise UsageError(f"--{name}: --{key} is for a commit. Add --rev.")

    def planned(self, versions: "Versions") -> "PlannedSide":
        from benchsuite.pairing.ab_plan import PlannedSide

        spec, version = self.entry.spec, self.version
        return PlannedSide(
            label=f"{spec.label}  {self._flags}".rstrip(),
            spec=spec,
            setup=versions.setup(version, spec, self.entry.model_file),
            repository=str(version.repository) if version.repository else None,
            commit=version.commit and version.commit[:12],
        )


def _size(entry: "Entry") -> tuple[int, ...]:
    spec = entry.spec
    return spec.device != "cpu", spec.nodes, spec.ranks_per_node, entry.cpus


def entries_of(flags: Settings, threshold: float, versions: "Versions", note: Callable[[str], None]) -> "list[Entry]":
    """One for each model, with its `ab` set. Every flag is checked before the first version is installed."""
    from benchsuite.pairing.ab_plan import AbPlan
    from benchsuite.sweep.baselines import PAIRING_FACTOR
    from benchsuite.sweep.planning import check_ranks

    models: Sequence[str | None] = models_of(merged(site_defaults(), flags)) if selectors_in(flags) else [None]
    chosen = []
    for a, b in [(_Choice("a", model, flags), _Choice("b", model, flags)) for model in models]:
        for key in () if a.version.commit or b.version.commit else {"repo", "build"} & flags.keys():
            raise UsageError(f"--{key} is for a commit. Give a side --rev.")
        if not (cause := a.entry.unsupported or b.entry.unsupported):
            chosen.append((a, b))
        elif len(models) > 1:
            note(f"Skipped: {cause}")
    for a, b in chosen:
        check_ranks([a.entry, b.entry], on_slurm=bool(flags.get("slurm")))
    if not chosen:
        raise BenchsuiteError(cause)
    budget_s, pairs = flags.get("total_s", BUDGET_S), flags.get("processes")
    return [
        replace(
            max(b.entry, a.entry, key=_size),
            memory_gb=a.entry.memory_gb + b.entry.memory_gb,
            minutes=max(a.entry.minutes, b.entry.minutes) * PAIRING_FACTOR + ceil(budget_s / 60) + (pairs or 0),
            model_file=None,
            ab=AbPlan(
                a=a.planned(versions),
                b=b.planned(versions),
                threshold=threshold,
                budget_s=budget_s,
                pairs=pairs,
                among=len(chosen),
            ),
        )
        for a, b in chosen
    ]
