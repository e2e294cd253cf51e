"""`run`, `ab` and `load_results`. The first two give their arguments to the code of the commands."""

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from benchsuite.cli.commands import ab as ab_command
from benchsuite.cli.commands import run as run_command
from benchsuite.cli.flags import ab_sides
from benchsuite.cli.flags.keywords import words_of
from benchsuite.cli.flags.paths import stored_path
from benchsuite.cli.output.comparisons import skipped
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.report.notebook import Comparison, Results
from benchsuite.results.store import each_result, started
from benchsuite.settings.table import SETTINGS

Name = str | os.PathLike[str]


def _names(models: Name | Iterable[Name] | None) -> list[str]:
    given = [models] if isinstance(models, str | os.PathLike) or callable(models) else list(models or ())
    for model in given:
        if not isinstance(model, str | os.PathLike):
            raise UsageError(
                f"Give a model's name, such as 'resnet50' or 'net.py:make', and not a {type(model).__name__}."
                " It is built in other processes. To measure a module in this one, use benchsuite.profile."
            )
    names = [os.fspath(model) for model in given]
    if flag := next((name for name in names if name.startswith("-")), None):
        raise UsageError(f"{flag!r} is not a model. Give flags as keyword arguments.")
    return names


def run(models: Name | Iterable[Name] | None = None, **flags: Any) -> Results:
    """Do what `benchsuite run` does, and return the results in the order of the plan.

    `flags` are as in a sweep file: `run("resnet50", device="cuda", bs=[8, 16])`. A run that fails raises no error. Its
    result has the `status` and the `error`.
    """
    words = words_of(flags, SETTINGS.values(), "benchsuite.run")
    _, outcome = run_command.execute([*_names(models), *words], prints_results=False)
    if outcome is None:
        return Results([])
    return Results(outcome.verdicts.results if outcome.verdicts else outcome.results.values())


def ab(
    model: Name | None = None, a: Mapping[str, Any] | None = None, b: Mapping[str, Any] | None = None, **flags: Any
) -> Comparison:
    """Do what `benchsuite ab` does for one model: `ab("resnet50", b={"compile": True})`.

    `a` and `b` have the flags of one side, and `flags` those of both. A side that fails raises an error.
    """
    if len(names := _names(model)) > 1 or {"all", "suite", "a", "b"} & flags.keys():
        raise UsageError("benchsuite.ab compares one model. Call it once for each.")
    words = [*names, *words_of(flags, (*ab_sides.FOR_BOTH, *ab_sides.FOR_A_SIDE), "benchsuite.ab")]
    for name, own in (("a", a), ("b", b)):
        if not isinstance(own, Mapping | None):
            raise UsageError(f'benchsuite.ab: {name} must be a dict, such as {{"compile": True}}, not {own!r}.')
        words.append(f"--{name}={shlex.join(words_of(own or {}, ab_sides.FOR_A_SIDE, f'benchsuite.ab: {name}'))}")
    [found], outputs = ab_command.measure(words)
    outputs.write([found], None)
    if not found.pairs:
        raise BenchsuiteError(found.warnings[0])
    return Comparison(**vars(found), threshold=outputs.threshold)


def load_results(path: Name = "latest") -> Results:
    """Read every result in a file, a sweep or a results folder, oldest first. `path` may be a sweep's id."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"benchsuite.load_results reads one path, and not a {type(path).__name__}.")
    return Results(sorted(each_result(stored_path(os.fspath(path), {}), skipped), key=started))
