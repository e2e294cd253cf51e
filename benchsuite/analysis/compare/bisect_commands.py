"""The `bisect` commands that would find the cause of a regression."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from benchsuite.analysis.environment import changed_settings
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec, default_precision
from benchsuite.settings.table import SETTINGS
from benchsuite.zoo.registry import user_file

SHORT_HASH = 12


def _flags(spec: RunSpec) -> Iterator[str]:
    yield from (spec.model, "-d", spec.device, "-t", spec.test)
    if spec.kind == "script":
        spec = replace(spec, script_args=[])
    else:
        yield from ("--bs", str(spec.batch_size))
        if spec.precision != default_precision(spec.model, spec.device):
            yield from ("--precision", str(spec.precision))
    chosen = changed_settings(replace(spec, env={}, precision=RunSpec.precision), "work", "speed", "listed")
    chosen |= {"models_dir": spec.models_dir} | (
        {} if user_file(spec.model) else {"weights": spec.weights, "data": spec.data}
    )
    for name, value in chosen.items():
        if value not in (None, "auto"):
            yield from [SETTINGS[name].flag] if value is True else [SETTINGS[name].flag, str(value)]
    for variable in spec.env.items():
        yield from ("--env", "=".join(variable))
    for path in spec.allow_writes:
        yield from ("--allow-writes", path)


def _ranges(old: Result, new: Result) -> Iterator[tuple[str, ...]]:
    """Each ends with the good and the bad version."""
    was, now = (result.kept and result.kept.model for result in (old, new))
    # A commit to benchsuite matters to a model of its zoo only if it changed that model's folder.
    is_untouched = was and now and now.commit is None and was.copy == now.copy
    if old.source and new.source and old.source.commit != new.source.commit and not is_untouched:
        yield old.source.commit[:SHORT_HASH], new.source.commit[:SHORT_HASH]
    before = {library.folder: library.commit for library in old.kept.libraries} if old.kept else {}
    for library in new.kept.libraries if new.kept else ():
        if (good := before.get(library.folder)) and library.commit not in (None, good):
            yield "--repo", library.folder, good[:SHORT_HASH], str(library.commit)[:SHORT_HASH]
    olds, news = ((result.machine and result.machine.packages) or {} for result in (old, new))
    upgraded = [name for name in news if olds.get(name, news[name]) != news[name]]
    # These follow the version of torch.
    for name in upgraded:
        if "torch" not in upgraded or name not in ("torchvision", "torchaudio", "triton"):
            yield "--package", name, olds[name], news[name]


def bisect_commands(old: Result, new: Result) -> list[str]:
    arguments = ["--", *new.spec.script_args] if new.spec.script_args else []
    return [
        shlex.join(["benchsuite", "bisect", *_flags(new.spec), *what, "--good", good, "--bad", bad, *arguments])
        for *what, good, bad in (_ranges(old, new) if new.spec.kind in ("model", "script") else ())
    ]
