"""Ranks the nodes and GPUs that made the same run with --each-node, and says what is different on the slow ones."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import log, sqrt
from statistics import median

import numpy as np

from benchsuite.analysis.environment import Benchmark, Facts, environment, hardware, settings
from benchsuite.analysis.estimate import ALPHA, MEDIAN_VARIANCE, Estimate, pooled_variance
from benchsuite.results.comparison import THRESHOLD
from benchsuite.results.result import Result, Timing
from benchsuite.results.spec import RunSpec

# The scatter among healthy nodes can be estimated from this many.
LEAST_FOR_SCATTER = 5
MAD_TO_SD = 1.4826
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


def _judged(places: list[Place], threshold: float) -> Iterator[Place]:
    """The noise within a node comes from all their processes. The chance of a false alarm is shared by all."""
    processes = [np.log([median(steps) for steps in place.timing.samples_ms]) for place in places]
    variance, freedom = pooled_variance(*processes)
    levels = np.log([place.timing.median_ms for place in places])
    scatter = MAD_TO_SD * float(np.median(np.abs(levels - np.median(levels)))) * (len(places) >= LEAST_FOR_SCATTER)
    for at, place in enumerate(places):
        own = float(variance) * (MEDIAN_VARIANCE if len(processes[at]) > 2 else 1) / len(processes[at])
        between = sqrt(max(scatter**2 - own, 0))
        log_ratio = float(levels[at] - np.median(np.delete(levels, at)))
        estimate = Estimate(log_ratio, sqrt(own * len(places) / (len(places) - 1)), max(freedom, 1), between)
        place = replace(place, ratio=estimate.ratio)  # noqa: PLW2901
        if log_ratio < log(1 + threshold):
            yield place
            continue
        # The interval has two sides, and only one of them counts.
        is_sure = (freedom or scatter) and estimate.is_beyond(0, 2 * ALPHA / len(places))
        peers = [peer.result for peer in places if peer.result is not place.result]
        verdict = "slow" if is_sure else "perhaps slow"
        yield replace(place, verdict=verdict, differences=tuple(_differences(place.result, peers)))


def rankings(results: Iterable[Result], threshold: float = THRESHOLD) -> list[Ranking]:
    groups: dict[Hashable, tuple[RunSpec, Facts, list[Place]]] = {}
    for result in results:
        if result.spec.node and result.timing:
            spec, machine = replace(result.spec, node=None, device=result.spec.device_type), hardware(result)
            key = Benchmark.of(spec), settings(spec), tuple(machine.items())
            groups.setdefault(key, (spec, machine, []))[2].append(Place(result, result.timing))
    found = []
    for spec, machine, places in groups.values():
        judged = list(_judged(places, threshold)) if len(places) > 1 else places
        found.append(Ranking(spec, machine, sorted(judged, key=lambda place: -place.timing.median_ms)))
    return found
