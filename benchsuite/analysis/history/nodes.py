"""Finds nodes that are always slower than the others of their kind."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from math import log, sqrt
from statistics import fmean, median, stdev

from benchsuite.analysis.estimate import ALPHA, Estimate
from benchsuite.analysis.history.index import Index, Run

# A node must have had this many turns. During a single turn, the cause could as well be a change over time.
LEAST_TURNS = 2
# A few turns allow no test. Then each must be this much slower, and stand out twice as far as any other node's turn.
CLEAR_RATIO = 1.15
# A turn is compared with this many turns of other nodes on each side.
NEIGHBOURS = 2
LEAST_SD = 0.005


def slow_nodes(index: Index, runs: Sequence[Run], threshold: float, among: int = 1) -> dict[str, Estimate]:
    """Each with its ratio to the other nodes at about the same time. `among` series are searched."""
    turns = [(node, median(log(run.median_ms) for run in turn)) for node, turn in groupby(runs, index.node_of)]
    offsets = defaultdict(list)
    for at, (node, level) in enumerate(turns if len(turns) > LEAST_TURNS else ()):
        near = turns[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS + 1]
        offsets[node].append(level - median(other for name, other in near if name != node))
    found = {}
    for node, own in offsets.items():
        if node and len(own) >= LEAST_TURNS and fmean(own) >= log(1 + threshold):
            estimate = Estimate(fmean(own), stdev(own) / sqrt(len(own)), len(own) - 1, LEAST_SD)
            most = max(offset for name, others in offsets.items() if name != node for offset in others)
            is_clear = min(own) > max(log(CLEAR_RATIO), 2 * most)
            if is_clear or estimate.is_beyond(0, ALPHA / among / len(offsets)):
                found[node] = estimate
    return found


def node_note(node: str, estimate: Estimate) -> str:
    return f"The node {node} is {estimate.ratio - 1:.0%} slower than the other nodes of its kind."
