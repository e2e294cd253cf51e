"""The tables of --each-node."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from benchsuite.analysis.environment import hardware_name
from benchsuite.document.blocks import Block, Notes, Only, Section
from benchsuite.document.table import Table, decimal, interval, numeric, words
from benchsuite.report.text.ranks import MAX_UNFILTERED
from benchsuite.report.text.run import throughput_cell
from benchsuite.results.result import Result
from benchsuite.results.spec import COLLECTIVES

if TYPE_CHECKING:
    from benchsuite.analysis.ranking import Ranking


def rankings_of(results: Sequence[Result]) -> "list[Ranking]":
    if not any(result.spec.node for result in results):
        return []
    from benchsuite.analysis.ranking import rankings  # It imports scipy.

    return rankings(results)


def node_sections(results: Sequence[Result]) -> Iterator[Block]:
    rankings = rankings_of(results)
    if lines := list(conclusions(rankings, results)):
        yield Only(["html"], Section("Nodes that need attention", [Notes(lines, "notice")]))
    for ranking in rankings:
        title = f"{ranking.spec.label} on each {hardware_name(ranking.machine)}"
        table = Table.of(
            {
                "Node": words(place.name),
                "Step ms": decimal(place.timing.step_ms),
                "95% interval": interval(place.timing.ci95_ms),
                "Throughput": throughput_cell(place.timing),
                "Against peers": numeric(place.ratio and place.ratio - 1, "{:+.1%}"),
                "Verdict": words(place.verdict),
            }
            for place in ranking.places
        )
        table = table.named(title, has_filter=len(table.rows) > MAX_UNFILTERED)
        yield Section(title, [table, Notes(list(notes(ranking)))])


def notes(ranking: "Ranking") -> Iterator[str]:
    named = [place for place in ranking.places if place.verdict]
    for place in named:
        size = f"its step takes {(place.ratio or 1) - 1:.1%} longer than its peers'"
        doubt = "" if place.verdict == "slow" else " Noise could explain this, so run again with more --processes."
        differs = "; ".join(place.differences) or "nothing that benchsuite records"
        yield f"{place.name} is {place.verdict}: {size}.{doubt} What differs: {differs}."
    if not named:
        yield "No node stands out." if len(ranking.places) > 1 else "It has no peer on the same kind of machine."


def conclusions(rankings: Sequence["Ranking"], results: Sequence[Result]) -> Iterator[str]:
    """Say what all the sweep's runs together show about its nodes."""
    links = [each for each in rankings if each.spec.model == COLLECTIVES and len(each.places) > 1]
    alone = [each for each in rankings if not each.spec.ranks and len(each.places) > 1]
    in_doubt = {node for each in alone for place in each.places if place.verdict for node in place.nodes}
    measured = {node for each in alone for place in each.places for node in place.nodes}
    for node in dict.fromkeys(node for each in rankings for node in each.slow_nodes):
        if any(node in each.slow_nodes for each in alone):
            yield f"{node} computes slowly even without communication, so check its device."
        elif any(node in each.slow_nodes for each in links) and node in measured - in_doubt:
            yield f"{node} is slow in the collectives, but not when it computes alone, so check its link."
        else:
            yield f"{node} is slow. To tell its link from its device, run both `collectives` and a model without ranks."
    missed = {str(result.spec.node): None for result in results if result.spec.node and not result.timing}
    if missed:
        yield f"Not reached, or without a time for some run: {', '.join(missed)}."
