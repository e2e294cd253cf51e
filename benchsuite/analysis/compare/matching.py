"""Decides which old result each new one is compared with."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchsuite.analysis.environment import Benchmark, hardware, is_unseen, knows_machine, settings
from benchsuite.analysis.history.index import Index, Indexed, Lapse, stored
from benchsuite.errors import UsageError
from benchsuite.results.gather import PLAN, each_result, for_comparing, started
from benchsuite.results.result import Result

Match = tuple[Result | None, Result | None]
# A benchmark, its kind of machine, and the user's settings.
_Key = tuple[Benchmark, Hashable, str]
Latest = dict[_Key, Result]


class _Seen(NamedTuple):
    started_s: float
    key: _Key
    knows_machine: bool


def _last_of_each(runs: Sequence[_Seen]) -> dict[_Key, int]:
    """Keeps the order. A run that failed before it identified its machine gets that of its benchmark's last run."""
    last_machine: dict[Benchmark, Hashable] = {}
    keys: dict[int, _Key] = {}
    last: dict[_Key, int] = {}
    for at in sorted(range(len(runs)), key=lambda at: runs[at].started_s):
        benchmark, machine, chosen = runs[at].key
        if runs[at].knows_machine:
            last_machine[benchmark] = machine
        keys[at] = benchmark, last_machine.get(benchmark, machine), chosen
        last[keys[at]] = at
    return {keys[at]: last[keys[at]] for at in range(len(runs))}


def latest_of(results: Sequence[Result]) -> Latest:
    """The latest run of each benchmark, kind of machine and choice of settings."""

    def seen(result: Result) -> _Seen:
        key = Benchmark.of(result.spec), tuple(hardware(result).items()), settings(result.spec)
        return _Seen(started(result).timestamp(), key, knows_machine(result))

    return {key: results[at] for key, at in _last_of_each(list(map(seen, results))).items()}


def latest_in(
    path: Path, skipped: Callable[[str], None], wanted: Callable[[str, float], bool] = lambda _id, _started_s: True
) -> Latest:
    """`latest_of` the results in a file or a folder. Of a folder with many sweeps, only those results are loaded."""
    if not path.is_dir() or (path / PLAN).is_file():
        results = map(for_comparing, each_result(path, skipped))
        return latest_of([one for one in results if wanted(one.id, started(one).timestamp())])
    index = Index.of(path, skipped)
    every: list[Indexed] = [run for file in index.files.values() for run in (*file.runs, *file.lapses)]
    if not every:
        raise UsageError(f"{path} holds no result.")
    runs = [run for run in every if wanted(run.id, run.started_s)]
    machines = [tuple(series.hardware.items()) for series in index.series]

    def seen(run: Indexed) -> _Seen:
        key = index.series[run.series].benchmark._replace(device=run.device), machines[run.series], run.settings
        return _Seen(run.started_s, key, not isinstance(run, Lapse) or run.knows_machine)

    chosen = _last_of_each(list(map(seen, runs)))
    return {key: for_comparing(result) for key, at in chosen.items() if (result := stored(runs[at]))}


def _by(key_part: Callable[[_Key], Hashable], keys: Iterable[_Key]) -> dict[Hashable, list[_Key]]:
    groups = defaultdict(list)
    for key in keys:
        groups[key_part(key)].append(key)
    return groups


def matched(old: Latest, new: Latest) -> list[Match]:
    """Pairs the old and the new runs.

    A run without an exact match gets another run of its benchmark, or else a similar benchmark if there is only one.
    """
    olds, news = dict(old), new
    if len(olds) == len(news) == 1:
        return [(*olds.values(), *news.values())]  # type: ignore[list-item]
    key_parts: list[tuple[Callable[[_Key], Hashable], bool]] = [
        (lambda key: key, False),
        (lambda key: key[:2], False),
        (lambda key: key[0], False),
        (lambda key: key[0]._replace(device=""), True),
        (lambda key: (key[0].model, key[0].test), True),
    ]
    partners: dict[_Key, Result] = {}
    for key_part, must_be_unique in key_parts:
        left = _by(key_part, sorted(olds, key=lambda key: started(olds[key]), reverse=True))
        for part, keys in _by(key_part, (key for key in news if key not in partners)).items():
            if not must_be_unique or len(keys) == len(left[part]) == 1:
                partners |= {key: olds.pop(partner) for key, partner in zip(keys, left[part], strict=False)}
    for key in (key for key, result in news.items() if key not in partners and is_unseen(result.spec)):
        same_script = [other for other in olds if (other[0].model, other[2]) == (key[0].model, key[2])]
        same_script = [other for other in same_script if news[key].spec.auto_test or other[0].test == key[0].test]
        if same_script:
            partners[key] = olds.pop(same_script[-1])
    present: list[Match] = [(partners.get(key), result) for key, result in news.items()]
    return present + [(result, None) for result in olds.values()]
