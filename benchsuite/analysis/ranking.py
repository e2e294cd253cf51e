"""Finds slow nodes: among those that made the same run with --each-node, and in a benchmark's history.

Each of the two gives every node an `Estimate` against its peers, and `_slow` tests these.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import log, sqrt
from statistics import median
from typing import TypeVar

import numpy as np

from benchsuite.analysis.environment import Facts, Key, environment
from benchsuite.analysis.estimate import ALPHA, MEDIAN_VARIANCE, MIN_SD, Estimate, of_mean, pooled_variance, robust_sd
from benchsuite.results.comparison import THRESHOLD
from benchsuite.results.result import Result, Timing
from benchsuite.results.spec import RunSpec

# The scatter among healthy nodes can be estimated from this many.
MIN_NODES_FOR_SCATTER = 5
# In a history, a node must have had this many turns. During one turn, the cause could as well be a change over time.
MIN_TURNS = 2
# A few turns allow no test. Then each must be this much slower, and stand out twice as far as any other node's turn.
CLEAR_RATIO = 1.15
# A turn is compared with this many turns of other nodes on each side.
NEIGHBOURS = 2
# Each reading of a GPU's sensors, with its unit and the share by which it must differ from the peers'.
_READINGS = {
    "sm_clock_mhz": ("SM clock", "MHz", 0.02),
    "memory_clock_mhz": ("memory clock", "MHz", 0.02),
    "power_limit_w": ("power limit", "W", 0.02),
    "temperature_c": ("temperature", "°C", 0.12),
}
_WARNINGS = {
    "load": "other work on the machine",
    "shared_node": "other jobs",
    "gpu": "other processes on the GPU",
    "governor": "a changing CPU clock",
}
_Node = TypeVar("_Node")


@dataclass(frozen=True)
class Place:
    """`ratio` is its step divided by the median of its peers'. `verdict` is "slow", "perhaps slow" or empty."""

    result: Result
    timing: Timing
    ratio: float | None = None
    verdict: str = ""
    differences: tuple[str, ...] = ()

    @property
    def nodes(self) -> list[str]:
        return (self.result.spec.node or "").split(",")

    @property
    def name(self) -> str:
        spec = self.result.spec
        return f"{spec.node} {spec.device}" if ":" in spec.device else str(spec.node)


@dataclass(frozen=True)
class Ranking:
    """Peers: the places that made one run on one kind of machine. The slowest is first."""

    spec: RunSpec
    machine: Facts
    places: list[Place]

    @property
    def slow_nodes(self) -> list[str]:
        """Of runs on several nodes, a node is slow if all its runs are."""
        slow = Counter(node for place in self.places if place.verdict == "slow" for node in place.nodes)
        runs = Counter(node for place in self.places for node in place.nodes)
        return [node for node in slow if self.spec.nodes == 1 or slow[node] == runs[node]]


def _facts(result: Result) -> Facts:
    facts = {name: value for name, value in environment(result).items() if name not in ("host", "node")}
    if result.gpu and result.gpu.throttled_by is not None:
        facts["throttled by"] = " and ".join(result.gpu.throttled_by) or "nothing"
    return {name: value for name, value in facts.items() if "VISIBLE_DEVICES" not in name}


def _differences(result: Result, peers: Sequence[Result]) -> Iterator[str]:
    theirs = list(map(_facts, peers))
    for name, value in _facts(result).items():
        if (usual := Counter(facts.get(name) for facts in theirs).most_common(1)[0][0]) != value:
            yield f"{name} {value} (peers: {usual or 'none'})"
    for field, (name, unit, share) in _READINGS.items():
        own, known = getattr(result.gpu, field, None), [getattr(peer.gpu, field, None) for peer in peers]
        if own is not None and (readings := list(filter(None, known))) and abs(own / median(readings) - 1) > share:
            yield f"{name} {own:,.0f} {unit} (peers: {median(readings):,.0f})"
    for code, text in _WARNINGS.items():
        if code in result.warning_codes and 2 * sum(code in peer.warning_codes for peer in peers) < len(peers):
            yield text


def _slow(estimates: Mapping[_Node, Estimate], threshold: float, alpha: float) -> dict[_Node, bool]:
    """Find the nodes that are slower than their peers by the threshold, and say whether that is significant."""
    return {
        node: estimate.is_beyond(0, alpha)
        for node, estimate in estimates.items()
        if estimate.log_ratio >= log(1 + threshold)
    }


def _ranked(places: list[Place], threshold: float) -> list[Place]:
    """Compare each place with the others. The noise within a node comes from the processes of all of them."""
    processes = [np.log(place.timing.process_ms) for place in places]
    variance, freedom = pooled_variance(*processes)
    levels = np.log([place.timing.step_ms for place in places])
    scatter = robust_sd(levels.tolist()) if len(places) >= MIN_NODES_FOR_SCATTER else 0.0
    estimates = {}
    for at, own in enumerate(processes):
        within = float(variance) * (MEDIAN_VARIANCE if len(own) > 2 else 1) / len(own)
        error, between = sqrt(within * len(places) / (len(places) - 1)), sqrt(max(scatter**2 - within, 0))
        estimates[at] = Estimate(float(levels[at] - np.median(np.delete(levels, at))), error, max(freedom, 1), between)
    ranked = [replace(place, ratio=estimates[at].ratio) for at, place in enumerate(places)]
    # All places share the chance of a false alarm. The interval has two sides, and only one of them counts.
    for at, is_significant in _slow(estimates, threshold, 2 * ALPHA / len(places)).items():
        peers = [peer.result for peer in places if peer is not places[at]]
        verdict = "slow" if is_significant and (freedom or scatter) else "perhaps slow"
        ranked[at] = replace(ranked[at], verdict=verdict, differences=tuple(_differences(places[at].result, peers)))
    return ranked


def rankings(results: Iterable[Result], threshold: float = THRESHOLD) -> list[Ranking]:
    """Rank the nodes and GPUs that made the same run, and say what is different on the slow ones."""
    groups: dict[Key, tuple[RunSpec, list[Place]]] = {}
    for result in results:
        if result.spec.node and result.timing:
            spec = replace(result.spec, node=None, device=result.spec.device_type)
            groups.setdefault(Key.of(replace(result, spec=spec)), (spec, []))[1].append(Place(result, result.timing))
    found = []
    for key, (spec, places) in groups.items():
        ranked = _ranked(places, threshold) if len(places) > 1 else places
        found.append(Ranking(spec, dict(key.hardware), sorted(ranked, key=lambda place: -place.timing.step_ms)))
    return found


def slow_nodes_over_time(
    runs: Sequence[tuple[str | None, float]], threshold: float, series: int
) -> dict[str, Estimate]:
    """Find the nodes that are always slower than the other nodes at about the same time.

    Each run is its node and its median step, oldest first. So many `series` share the chance of a false alarm.
    """
    turns = [(node, median(log(ms) for _, ms in turn)) for node, turn in groupby(runs, lambda run: run[0])]
    if len(turns) <= MIN_TURNS:
        return {}
    offsets = defaultdict(list)
    for at, (node, level) in enumerate(turns):
        near = turns[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS + 1]
        offsets[node].append(level - median(other for name, other in near if name != node))
    estimates = {node: of_mean(own, MIN_SD) for node, own in offsets.items() if node and len(own) >= MIN_TURNS}
    found = {}
    for node, is_significant in _slow(estimates, threshold, ALPHA / series / len(offsets)).items():
        others = max(offset for name, theirs in offsets.items() if name != node for offset in theirs)
        if is_significant or min(offsets[node]) > max(log(CLEAR_RATIO), 2 * others):
            found[node] = estimates[node]
    return found


def node_note(node: str, estimate: Estimate) -> str:
    return f"The node {node} is {estimate.ratio - 1:.0%} slower than the other nodes of its kind."
