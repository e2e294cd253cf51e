"""Decides which old result each new one is compared with."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from benchsuite.analysis.environment import Benchmark, hardware, settings
from benchsuite.results.gather import started
from benchsuite.results.result import Result

Match = tuple[Result | None, Result | None]
# A benchmark, its kind of machine, and the user's settings.
_Key = tuple[Benchmark, Hashable, str]


def _latest(results: Sequence[Result]) -> dict[_Key, Result]:
    """Keeps the order. A run that failed before it identified its machine gets that of its benchmark's last run."""
    last_machine: dict[Benchmark, Hashable] = {}
    keys: dict[int, _Key] = {}
    latest: dict[_Key, Result] = {}
    for result in sorted(results, key=started):
        benchmark, machine = Benchmark.of(result.spec), tuple(hardware(result).items())
        if result.timing or (result.machine and result.machine.threads):
            last_machine[benchmark] = machine
        keys[id(result)] = key = benchmark, last_machine.get(benchmark, machine), settings(result.spec)
        latest[key] = result
    return {keys[id(result)]: latest[keys[id(result)]] for result in results}


def _by(key_part: Callable[[_Key], Hashable], keys: Iterable[_Key]) -> dict[Hashable, list[_Key]]:
    groups = defaultdict(list)
    for key in keys:
        groups[key_part(key)].append(key)
    return groups


def matched(old: Sequence[Result], new: Sequence[Result]) -> list[Match]:
    """Pairs the latest old and new run of each benchmark, kind of machine and choice of settings.

    A run without an exact match gets another run of its benchmark, or else a similar benchmark if there is only one.
    """
    olds, news = _latest(old), _latest(new)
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
    present: list[Match] = [(partners.get(key), result) for key, result in news.items()]
    return present + [(result, None) for result in olds.values()]
