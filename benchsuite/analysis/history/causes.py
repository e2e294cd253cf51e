"""Finds the likely cause of a change in a history, and groups the changes that share a cause."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from math import log
from statistics import mode

from benchsuite.analysis.environment import Facts
from benchsuite.results.comparison import Change, Difference, KindChange, LayerChange

# A side has a value if this share of its runs have it. This tolerates a change point that is off by one run.
STEADY = 0.8
# These facts are ignored if they change from run to run.
INCIDENTAL = ("host", "benchsuite commit")
# Changes with one cause come within this time of each other, even if some benchmarks run only weekly.
SAME_CAUSE_WITHIN = timedelta(days=14)
MIN_EXPLAINED = 0.25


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
            # The value changes often, like a nightly torch version. Use the two runs next to the change.
            old, new = (None, None) if name in INCIDENTAL else (values[0][0], values[1][0])
        if old != new:
            found.append(Difference(name=name, old=old, new=new))
    return found


def where(
    layers: Sequence[LayerChange], kinds: Sequence[KindChange], ratio: float, layer_ratio: float | None
) -> str | None:
    """The kind of layer that changed most, unless the changed layers are a small part of the step's change."""
    if abs(log(layer_ratio or 1)) < MIN_EXPLAINED * abs(log(ratio)):
        return None
    by_kind: dict[str, float] = {}
    for layer in layers:
        by_kind[layer.kind] = by_kind.get(layer.kind, 0.0) + layer.delta_ms
    by_kind |= {kind.kind: kind.delta_ms for kind in kinds}
    return max(by_kind, key=lambda kind: abs(by_kind[kind]), default=None)


def _moment(change: Change) -> datetime:
    return datetime.fromisoformat(change.date)


def grouped(found: Sequence[Change]) -> list[list[Change]]:
    """Groups changes by direction, kind of layer, kind of machine, and change of environment (or else the day)."""
    groups: list[list[Change]] = []
    latest: dict[object, list[Change]] = {}
    for change in found:
        cause = change.differences[0] if change.differences else change.date[:10]
        key = change.verdict, change.where, change.hardware, cause
        if key not in latest or (_moment(change) - _moment(latest[key][0]) > SAME_CAUSE_WITHIN and not change.node):
            latest[key] = []
            groups.append(latest[key])
        latest[key].append(change)
    return groups
