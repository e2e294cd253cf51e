"""Finds each benchmark's latest result, and decides which old result a new one is compared with."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchsuite.analysis.environment import Benchmark, Key, is_unseen, knows_machine
from benchsuite.analysis.index import FailedRun, Index, Indexed, Run
from benchsuite.errors import UsageError
from benchsuite.results.result import Result
from benchsuite.results.store import PLAN, each_result, for_comparing, started

Match = tuple[Result | None, Result | None]
# The parts of a key by which runs are matched, best first, and whether only one run on each side may have that part.
_MATCH_BY: tuple[tuple[Callable[[Key], Hashable], bool], ...] = (
    (lambda key: key, False),
    (lambda key: (key.benchmark, key.hardware), False),
    (lambda key: key.benchmark, False),
    (lambda key: key.benchmark._replace(device=""), True),
    (lambda key: key.benchmark._replace(location=""), True),
    (lambda key: (key.benchmark.model, key.benchmark.test, key.benchmark.batch_size), True),
    (lambda key: (key.benchmark.model, key.benchmark.test), True),
)


class _Candidate(NamedTuple):
    started_s: float
    key: Key
    knows_machine: bool


def _last_of_each(runs: Sequence[_Candidate]) -> dict[Key, int]:
    """Find the position of each key's last run, in the order of `runs`.

    A run that failed before it identified its machine gets the machine of its benchmark's last run.
    """
    last_hardware: dict[Benchmark, tuple[tuple[str, str], ...]] = {}
    keys: dict[int, Key] = {}
    last: dict[Key, int] = {}
    for at in sorted(range(len(runs)), key=lambda at: runs[at].started_s):
        key = runs[at].key
        if runs[at].knows_machine:
            last_hardware[key.benchmark] = key.hardware
        keys[at] = key._replace(hardware=last_hardware.get(key.benchmark, key.hardware))
        last[keys[at]] = at
    return {keys[at]: last[keys[at]] for at in range(len(runs))}


def latest_of(results: Sequence[Result]) -> dict[Key, Result]:
    runs = [_Candidate(started(result).timestamp(), Key.of(result), knows_machine(result)) for result in results]
    return {key: results[at] for key, at in _last_of_each(runs).items()}


def latest_in(
    path: Path, skipped: Callable[[str], None], wanted: Callable[[str, float], bool] = lambda _id, _started_s: True
) -> dict[Key, Result]:
    """Load each key's latest result in a file or a folder. Of a folder with many sweeps, only those are loaded."""
    if not path.is_dir() or (path / PLAN).is_file():
        results = map(for_comparing, each_result(path, skipped))
        return latest_of([one for one in results if wanted(one.id, started(one).timestamp())])
    index = Index.of(path, skipped)
    every = [run for file in index.files.values() for run in file.every]
    if not every:
        raise UsageError(f"{path} holds no result.")
    runs = [run for run in every if wanted(run.id, run.started_s)]
    last = _last_of_each(
        [
            _Candidate(run.started_s, index.key_of(run), not isinstance(run, FailedRun) or run.knows_machine)
            for run in runs
        ]
    )
    return {key: result for key, at in last.items() if (result := runs[at].load_for_comparing())}


def last_results(index: Index) -> Iterator[Result]:
    """Load the last result of each series and choice of settings, even if it failed. Only these files are read.

    A run that failed before it recorded its machine or its weights replaces the last run that it could match. A quick
    run replaces no thorough one, because that may show an open regression.
    """
    kept: dict[object, list[Indexed]] = defaultdict(list)
    every: list[Indexed] = [*index.runs(), *index.failures()]
    for run in index.in_order(every):
        key, series = index.key_of(run), index.series[run.series]
        latest = kept[key.benchmark, key.settings]
        alike = [other for other in latest if series.agrees_with(index.series[other.series])]
        if index.origins[run.origin].is_quick and not all(index.origins[other.origin].is_quick for other in alike):
            continue
        replaced = [
            other for other in alike if isinstance(other, FailedRun) or isinstance(run, Run) or other is alike[-1]
        ]
        latest[:] = [*(other for other in latest if other not in replaced), run]
    return (result for runs in kept.values() for run in runs if (result := run.load()))


def _grouped_by(part_of: Callable[[Key], Hashable], keys: Iterable[Key]) -> dict[Hashable, list[Key]]:
    groups = defaultdict(list)
    for key in keys:
        groups[part_of(key)].append(key)
    return groups


def matched(old: dict[Key, Result], new: dict[Key, Result]) -> list[Match]:
    """Pair the old and the new runs.

    A run without an exact match gets another run of its benchmark, or else a similar benchmark if there is only one.
    """
    if len(old) == len(new) == 1:
        return list(zip(old.values(), new.values(), strict=True))
    unused, partners = dict(old), dict[Key, Result]()
    for part_of, must_be_unique in _MATCH_BY:
        left = _grouped_by(part_of, sorted(unused, key=lambda key: started(unused[key]), reverse=True))
        for part, keys in _grouped_by(part_of, (key for key in new if key not in partners)).items():
            if not must_be_unique or len(keys) == len(left[part]) == 1:
                partners |= {key: unused.pop(partner) for key, partner in zip(keys, left[part], strict=False)}
    for key, result in new.items():
        if key in partners or not is_unseen(result.spec):
            continue
        same_code = [
            other
            for other in unused
            if (other.benchmark.model, other.settings) == (key.benchmark.model, key.settings)
            and (result.spec.auto_test or other.benchmark.test == key.benchmark.test)
        ]
        if same_code:
            partners[key] = unused.pop(same_code[-1])
    present: list[Match] = [(partners.get(key), result) for key, result in new.items()]
    return present + [(result, None) for result in unused.values()]
