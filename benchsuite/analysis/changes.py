"""The changes in a history: those that a search finds, those that pairs have shown, and their likely causes."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache
from math import log
from statistics import median, mode
from typing import Any

import numpy as np

from benchsuite.analysis import change_points
from benchsuite.analysis.blame import Contrast
from benchsuite.analysis.change_points import MIN_LEVEL_RUNS, Pelt, batched
from benchsuite.analysis.environment import Facts, differences, hardware_name
from benchsuite.analysis.estimate import (
    ALPHA,
    CHANGES,
    Array,
    Estimate,
    Finding,
    against_earlier,
    direction_of,
    is_large,
    of_levels,
)
from benchsuite.analysis.evidence import Evidence, tests_for, with_layers
from benchsuite.analysis.index import Index, Run
from benchsuite.analysis.ranking import node_note, slow_nodes_over_time
from benchsuite.analysis.verdict import compare
from benchsuite.results.comparison import Change, Difference, KindChange, LayerChange

# Here the replicates are whole runs, so their variance includes the drift between runs. Only long-term drift is added.
DRIFT, LEVEL_SD = 0.02, 0.002
# How many runs on each side of a change are used to compare the layers, and the environment.
LAYER_RUNS, ENVIRONMENT_RUNS = 20, 5
# How many series may wait for the search. Each holds its layer times in memory.
MAX_SEARCHING = 150
# Two levels differ, whatever their noise, if all runs of one are this many times as long as all runs of the other.
CLEAR_GAP = 1.5
# The last run is a change by itself if it is this many times as long as every run of the level before it.
LONE_GAP = 3.0
ONE_RUN = "Only the last run shows this so far. It may have been disturbed."
# The error rate of the test whether a second change has followed one that is still open. It is made on every night.
SECOND_CHANGE_ALPHA = 0.001
# A change that the search finds this many runs from a paired one is the same change.
SAME_WITHIN = 2
_NO_CHANGE = Estimate(0, 0, float("inf"))
# A side has a value if this share of its runs have it. This tolerates a change point that is off by one run.
STEADY = 0.8
# These facts are ignored if they change from run to run.
INCIDENTAL = ("host", "benchsuite commit")
# Changes with one cause come within this time of each other, even if some benchmarks run only weekly.
SAME_CAUSE_WITHIN = timedelta(days=14)
MIN_EXPLAINED = 0.25


def searched_changes(index: Index, series: dict[int, list[Run]], threshold: float) -> list[Change]:
    """Find the changes of level, and the slow nodes, oldest first."""
    # Each gap between two runs could give a false alarm.
    alpha = ALPHA / tests_for(sum(map(len, series.values())))
    found: list[Change] = []
    pelt = batched()
    searching: deque[_Series] = deque()
    for every in (runs for mixed in series.values() for runs in split_by_settings(mixed)):
        runs = [run for run in every if not index.origins[run.origin].is_quick] or every
        slow = slow_nodes_over_time(index.times_by_node(runs), threshold, len(series))
        found += (_slow_node(index, runs, node, estimate) for node, estimate in slow.items())
        runs = [run for run in runs if index.node_of(run) not in slow] if slow else runs
        if len(runs) >= 2 * MIN_LEVEL_RUNS:
            searching.append(_Series(index, runs, threshold, alpha, pelt))
        if len(searching) > MAX_SEARCHING:
            found += searching.popleft().changes()
    found += (change for one in searching for change in one.changes())
    return sorted(found, key=lambda change: change.date)


def facts_at(index: Index, run: Run) -> dict[str, Any]:
    """The fields of a change that begins with this run."""
    series = index.series[run.series]
    return index.shown(run).as_fields | {
        "settings": run.settings,
        "date": run.date,
        "hardware": hardware_name(series.hardware),
    }


def _slow_node(index: Index, runs: Sequence[Run], node: str, estimate: Estimate) -> Change:
    own = [run for run in runs if index.node_of(run) == node]
    others_ms = [run.step_ms for run in runs if index.node_of(run) != node]
    return Change(
        **facts_at(index, own[0]),
        verdict="slower",
        method="history",
        ratio=estimate.ratio,
        ci95=estimate.interval(),
        old_ms=median(others_ms),
        new_ms=median(run.step_ms for run in own),
        differences=[Difference(name="host", old=None, new=node)],
        notes=[f"{node_note(node, estimate)} Its runs are left out of the search for changes."],
        runs_before=len(others_ms),
        runs_after=len(own),
        where=None,
        node=node,
    )


def _is_apart(steady_ms: Array, other_ms: Array, threshold: float, alpha: float) -> bool:
    """Whether even the nearest of the other runs is far from the steady ones. They may differ much among themselves."""
    if len(steady_ms) <= MIN_LEVEL_RUNS or (other_ms.min() <= steady_ms.max() and other_ms.max() >= steady_ms.min()):
        return False
    nearest_ms, edge_ms = (
        (other_ms.min(), steady_ms.max()) if other_ms[0] > steady_ms[0] else (other_ms.max(), steady_ms.min())
    )
    nearest = against_earlier(steady_ms.tolist(), nearest_ms, LEVEL_SD)
    is_clear = nearest.is_beyond(0, alpha) or is_large(nearest_ms / edge_ms, CLEAR_GAP - 1)
    return is_clear and is_large(nearest.ratio, threshold)


def split_by_settings(runs: Sequence[Run]) -> list[list[Run]]:
    """Settings that replaced earlier ones continue their series. Settings used in parallel make separate series."""
    by_settings: dict[str, list[Run]] = {}
    for run in runs:
        by_settings.setdefault(run.settings, []).append(run)
    chains: list[list[Run]] = []
    for group in by_settings.values():
        if chain := next((chain for chain in chains if chain[-1].started_s < group[0].started_s), None):
            chain += group
        else:
            chains.append(group)
    return chains


class _Series:
    def __init__(self, index: Index, runs: Sequence[Run], threshold: float, alpha: float, pelt: Pelt) -> None:
        self._index, self._runs, self._threshold, self._alpha = index, runs, threshold, alpha
        self._step_ms = np.array([run.step_ms for run in runs])
        signals = [change_points.of_steps(self._step_ms)]
        # Layers that were timed by another method would look changed, so only the latest method counts.
        sampled = {at: index.layouts[run.layout].sampled for at, run in enumerate(runs) if run.layout is not None}
        latest = sampled[max(sampled)] if sampled else None
        layered = [at for at, method in sampled.items() if method == latest]
        layers = index.layers_of([runs[at] for at in layered]) if layered else None
        if layers:
            signals += change_points.of_shares(layers, layered, threshold)
        self._search = change_points.Search(signals, pelt)
        # One outlier would inflate the variance and hide a change, so the tests leave outliers out.
        outliers = set().union(*self._search.outliers)
        self._layers = layers and layers.rows([row for row, at in enumerate(layered) if at not in outliers])
        self._with_layers = [at for at in layered if at not in outliers]
        self._renamings = self._layers.renamings() if self._layers else []
        self._usual = np.array([at not in self._search.outliers[0] for at in range(len(runs))])

    def _level_ms(self, start: int, end: int) -> Array:
        """Without its outliers, unless too few runs would be left."""
        usual_ms = np.compress(self._usual[start:end], self._step_ms[start:end])
        return usual_ms if len(usual_ms) >= MIN_LEVEL_RUNS else self._step_ms[start:end]

    def changes(self) -> Iterator[Change]:
        """Drop the weakest candidate that fails its test, until none fails. Its neighbours get its runs."""
        remaining, tested = self._search.candidates(), cache(self._tested)
        while True:
            candidates = change_points.spaced(remaining)
            edges = [0, *sorted(candidates), len(self._runs)]
            spans = {span[1]: span for span in zip(edges, edges[1:], edges[2:], strict=False)}
            failing = (at for at in candidates[::-1] if tested(*spans[at]).finding not in CHANGES)
            if (weakest := next(failing, None)) is None:
                break
            remaining.remove(weakest)
        for span in spans.values():
            yield self._change(*span, tested(*span))
        start, last = edges[-2], len(self._runs) - 1
        level_ms = self._step_ms[start:last]
        if len(level_ms) > MIN_LEVEL_RUNS and self._step_ms[last] >= LONE_GAP * level_ms.max():
            step = against_earlier(level_ms.tolist(), self._step_ms[last], LEVEL_SD)
            found = self._evidence(start, last, last + 1, step, "slower").with_note(ONE_RUN)
            yield self._change(start, last, last + 1, found)

    def _evidence(self, start: int, split: int, end: int, step: Estimate, finding: Finding) -> Evidence:
        old_ms, new_ms = float(np.median(self._level_ms(start, split))), float(np.median(self._level_ms(split, end)))
        return Evidence(
            method="history", old_ms=old_ms, new_ms=new_ms, ratio=step.ratio, estimate=step, finding=finding
        )

    def _tested(self, start: int, split: int, end: int) -> Evidence:
        before, after = self._level_ms(start, split), self._level_ms(split, end)
        step = of_levels(before, after, drift=DRIFT, known_sd=LEVEL_SD)
        assert step is not None
        finding = step.finding(self._threshold, self._alpha)
        sides = (before, self._step_ms[split:end]), (after, self._step_ms[start:split])
        if any(_is_apart(steady, other, self._threshold, self._alpha) for steady, other in sides):
            finding = direction_of(step.ratio)
        found = self._evidence(start, split, end, step, finding)
        first, middle, last = (bisect_left(self._with_layers, at) for at in (start, split, end))
        first = max(first, middle - LAYER_RUNS, *(row for row in self._renamings if row < middle))
        last = min(last, middle + LAYER_RUNS, *(row for row in self._renamings if row > middle))
        if not self._layers or min(middle - first, last - middle) < MIN_LEVEL_RUNS:
            return found
        layers = Contrast(self._layers.rows(slice(first, last)), middle - first, found.old_ms)
        return with_layers(found, layers, self._threshold, self._alpha)

    def _change(self, start: int, split: int, end: int, found: Evidence) -> Change:
        runs, blame = self._runs, found.blame
        return Change(
            **facts_at(self._index, runs[split]),
            **found.as_fields(),
            old_commit=self._index.commit_of(runs[split - 1]),
            new_commit=self._index.commit_of(runs[split]),
            old_id=runs[split - 1].id,
            new_id=runs[split].id,
            differences=self._differences(start, split, end),
            runs_before=split - start,
            runs_after=end - split,
            where=where(blame.layers, blame.kinds, found.ratio, blame.ratio),
        )

    def _differences(self, start: int, split: int, end: int) -> list[Difference]:
        near = self._runs[max(start, split - ENVIRONMENT_RUNS) : split][::-1], self._runs[split:end][:ENVIRONMENT_RUNS]
        found = lasting_differences(*([self._index.facts_of(run) for run in runs] for runs in near))
        before, after = (
            {self._index.node_of(run) for run in runs} for runs in (self._runs[start:split], self._runs[split:end])
        )
        # One node's turn can be a level of its own.
        if not before & after and 1 in (len(before), len(after)) and all(fact.name != "host" for fact in found):
            old, new = (", ".join(sorted(map(str, nodes))) for nodes in (before, after))
            found.append(Difference(name="host", old=old, new=new))
        return found


def _paired_change(
    index: Index, runs: Sequence[Run], old: Run, previous: Run, at: int, threshold: float
) -> Change | None:
    run = runs[at]
    if not ((before := old.load()) and (after := run.load())):
        return None
    [found] = compare([(before, after)], threshold, benchmarks=after.baseline.benchmarks if after.baseline else 1)
    if found.verdict not in CHANGES or found.method != "pairs" or not found.ratio:
        return None
    facts = differences(index.facts_of(previous), index.facts_of(run))
    return Change(
        **vars(replace(found, differences=[fact for fact in facts if fact.name != "host"])) | facts_at(index, run),
        runs_before=at,
        runs_after=len(runs) - at,
        where=where(found.layers, found.kinds, found.ratio, found.layer_ratio),
        old_commit=index.commit_of(previous),
        new_commit=index.commit_of(run),
    )


def _paired_changes(index: Index, runs: Sequence[Run], threshold: float) -> Iterator[Change]:
    by_id = {run.id: run for run in runs}
    # For each baseline and line of work: the first run of the current level, and the last run.
    levels: dict[object, tuple[Run, Run]] = {}
    for at, run in enumerate(runs):
        if not (run.check and run.check.id in by_id) or run.check.could_not_pair:
            continue
        origin, baseline = index.origins[run.origin], by_id[run.check.id]
        key = baseline.id, origin.source and (origin.source.branch, origin.source.dirty)
        first, previous = levels.get(key, (baseline, baseline))
        step = run.check.step or _NO_CHANGE
        if first is baseline:
            may_differ = bool(run.check.step) and (run.check.verdict in CHANGES or is_large(step.ratio, threshold))
        else:
            assert first.check and first.check.step
            since = step.minus(first.check.step)
            may_differ = run.check.verdict == "same" or (
                since.is_beyond(0, SECOND_CHANGE_ALPHA) and is_large(since.ratio, threshold)
            )
        if may_differ and (change := _paired_change(index, runs, first, previous, at, threshold)):
            yield change
            first = run if run.check.step and is_large(step.ratio, threshold) else baseline
        levels[key] = first, run


def every_change(index: Index, series: dict[int, list[Run]], threshold: float) -> list[Change]:
    """Find the changes that pairs have shown, and those that the search finds elsewhere, oldest first."""
    paired, covered = [], set()
    for runs in series.values():
        for change in _paired_changes(index, runs, threshold):
            paired.append(change)
            near = runs[max(change.runs_before - SAME_WITHIN, 0) : change.runs_before + SAME_WITHIN + 1]
            covered |= {(run.id, change.verdict) for run in near}
    searched = (
        change
        for change in searched_changes(index, series, threshold)
        if (change.new_id, change.verdict) not in covered
    )
    return sorted([*paired, *searched], key=lambda change: change.date)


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
