"""The lines and sections of a run on several ranks."""

from benchsuite.document.blocks import Block, Chart, Notes, Section
from benchsuite.document.table import Table, byte_size, count, decimal, size, words
from benchsuite.results.modes import Collective, Distributed, Rank

# A table with more rows gets a filter on the page.
MAX_UNFILTERED = 20


def _step_ms(rank: Rank) -> float:
    return (rank.compute_ms or 0) + (rank.communication_ms or 0) + (rank.waiting_ms or 0)


def ranks_line(distributed: Distributed) -> str:
    text = f"{len(distributed.ranks):,}"
    if hosts := {rank.hostname for rank in distributed.ranks} - {None}:
        text += f" on {len(hosts):,} host(s)"
    if how := ", ".join(filter(None, [distributed.parallel, distributed.backend])):
        text += f" ({how})"
    return text


def straggler_line(distributed: Distributed) -> str | None:
    """Name the straggler. Return None if the ranks were not compared."""
    if len(distributed.ranks) == 1 or distributed.ranks[0].compute_ms is None:
        return None
    if distributed.straggler is None or (delay := distributed.delay) is None:
        return "no rank stands out"
    rank = next(each for each in distributed.ranks if each.rank == distributed.straggler)
    who = f"rank {rank.rank} on {rank.hostname}" if rank.hostname else f"rank {rank.rank}"
    share = f" ({delay.ms / _step_ms(rank):.0%} of the step)" if _step_ms(rank) else ""
    names = {"": "the model's own code", "(data)": "its DataLoader", "(unattributed)": "code outside the model"}
    where = "no one layer stands out"
    if delay.layer is not None and delay.layer_ms is not None:
        where = f"it loses {delay.layer_ms:,.3f} ms in {names.get(delay.layer, delay.layer)}"
    return f"{who} holds the others up by {delay.ms:,.3f} ms{share}; {where}"


def ranks_section(distributed: Distributed, max_ranks: int | None) -> Section:
    """Show the first ranks, and the straggler."""
    ranks, straggler = distributed.ranks, distributed.straggler
    shown = ranks[:max_ranks]
    shown += (rank for rank in ranks[len(shown) :] if rank.rank == straggler)
    table = Table.of(
        {
            "Rank": count(rank.rank),
            "Host": words(rank.hostname),
            "Device": words(rank.device_name),
            "Compute ms": decimal(rank.compute_ms),
            "Communication ms": decimal(rank.communication_ms),
            "Waiting ms": decimal(rank.waiting_ms),
            "Peak": byte_size(rank.peak_bytes),
            "Note": words("straggler" if rank.rank == straggler else None),
        }
        for rank in shown
    )
    blocks: list[Block] = []
    if ranks[0].compute_ms is not None:
        rows = [[one.rank, one.hostname or "", one.compute_ms, one.communication_ms, one.waiting_ms] for one in ranks]
        caption = "Communication is the time in collectives that no computing hides. Waiting is for slower ranks."
        blocks.append(Chart({"kind": "ranks", "rows": rows}, "Each rank's step", caption))
    blocks.append(table.named("Ranks", has_filter=len(ranks) > MAX_UNFILTERED))
    if left_out := len(ranks) - len(shown):
        blocks.append(Notes([f"… and {left_out:,} more. The report's page has them all."]))
    return Section("", blocks, page_title="Ranks")


def collectives_section(collectives: list[Collective]) -> Section:
    chart = Chart(
        {"kind": "collectives", "points": [[one.name, one.size_bytes, one.bus_bytes_per_s] for one in collectives]},
        "Bus bandwidth by size",
        "The size and the bus bandwidth are defined as in nccl-tests.",
    )
    table = Table.of(
        {
            "Collective": words(each.name),
            "Size": byte_size(each.size_bytes),
            "Mean ms": decimal(each.ms),
            "Algorithm bandwidth": size(each.algorithm_bytes_per_s, "B/s"),
            "Bus bandwidth": size(each.bus_bytes_per_s, "B/s"),
        }
        for each in collectives
    )
    return Section("", [chart, table.named("Collectives")], page_title="Collectives")
