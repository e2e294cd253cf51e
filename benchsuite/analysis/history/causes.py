"""What came with a change in a history, and which changes share it."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from statistics import mode

from benchsuite.analysis.blame import Blame
from benchsuite.analysis.environment import Facts
from benchsuite.results.comparison import Change, Difference

# A fact belongs to a side if this share of its runs have it. That forgives a change point that is one run off.
STEADY = 0.8
# Facts that say nothing if they change from night to night.
CHANCE = ("host", "benchsuite commit")
# Changes with one cause come within this time of each other, even if some benchmarks run only weekly.
ONE_OCCASION = timedelta(days=14)


def lasting_differences(before: Sequence[Facts], after: Sequence[Facts]) -> list[Difference]:
    """From the environments of a few runs on each side of a change, the nearest first."""
    sides = before, after
    found = []
    for name in dict.fromkeys(name for side in sides[::-1] for facts in side for name in facts):
        values = [[facts.get(name) for facts in side] for side in sides]
        if len({*values[0], *values[1]}) == 1:
            continue
        old, new = map(mode, values)
        if any(side.count(mode(side)) < STEADY * len(side) for side in values):
            # Such as a nightly build of torch: the two runs beside the change say which it was.
            old, new = (None, None) if name in CHANCE else (values[0][0], values[1][0])
        if old != new:
            found.append(Difference(name=name, old=old, new=new))
    return found


def where(blame: Blame) -> str | None:
    """The kind of layer that changed most."""
    by_kind: dict[str, float] = {}
    for layer in blame.layers:
        by_kind[layer.kind] = by_kind.get(layer.kind, 0.0) + layer.delta_ms
    by_kind |= {kind.kind: kind.delta_ms for kind in blame.kinds}
    return max(by_kind, key=lambda kind: abs(by_kind[kind]), default=None)


def _moment(change: Change) -> datetime:
    return datetime.fromisoformat(change.date)


def grouped(found: Sequence[Change]) -> list[list[Change]]:
    """Changes share a cause if they went the same way, in the same kind of layer, on the same kind of machine, and
    either with the same change of environment or, without one, on the same day."""
    groups: list[list[Change]] = []
    latest: dict[object, list[Change]] = {}
    for change in found:
        occasion = change.differences[0] if change.differences else change.date[:10]
        key = change.verdict, change.where, change.hardware, occasion
        if key not in latest or _moment(change) - _moment(latest[key][0]) > ONE_OCCASION:
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(change)
    return groups
