"""The tables of a run on several ranks."""

from benchsuite.report.grid import Grid, count, decimal, size, words
from benchsuite.results.modes import Collective, Distributed, Rank
from benchsuite.results.units import printable

# The terminal shows this many, and the straggler.
MOST_RANKS = 16


def step_ms(rank: Rank) -> float:
    return (rank.compute_ms or 0) + (rank.communication_ms or 0) + (rank.waiting_ms or 0)


def ranks_line(distributed: Distributed) -> str:
    hosts = {rank.hostname for rank in distributed.ranks} - {None}
    how = ", ".join(filter(None, [distributed.parallel, distributed.backend]))
    return f"{len(distributed.ranks):,}" + f" on {len(hosts):,} host(s)" * bool(hosts) + f" ({how})" * bool(how)


def straggler_line(distributed: Distributed) -> str | None:
    """None if the ranks were not compared."""
    if len(distributed.ranks) == 1 or distributed.ranks[0].compute_ms is None:
        return None
    if distributed.straggler is None or (delay := distributed.delay) is None:
        return "no rank stands out"
    rank = next(each for each in distributed.ranks if each.rank == distributed.straggler)
    who = f"rank {rank.rank}" + f" on {rank.hostname}" * bool(rank.hostname)
    share = f" ({delay.ms / step_ms(rank):.0%} of the step)" if step_ms(rank) else ""
    names = {"": "the model's own code", "(data)": "its DataLoader", "(unattributed)": "code outside the model"}
    where = "no one layer stands out"
    if delay.layer is not None and delay.layer_ms is not None:
        where = f"it loses {delay.layer_ms:,.3f} ms in {names.get(delay.layer, delay.layer)}"
    return printable(f"{who} holds the others up by {delay.ms:,.3f} ms{share}; {where}")


def ranks_grid(distributed: Distributed, most: int | None = None) -> Grid:
    shown = [
        rank for at, rank in enumerate(distributed.ranks) if at < (most or at + 1) or rank.rank == distributed.straggler
    ]
    return Grid.of(
        {
            "Rank": count(rank.rank),
            "Host": words(rank.hostname),
            "Device": words(rank.device_name),
            "Compute ms": decimal(rank.compute_ms),
            "Communication ms": decimal(rank.communication_ms),
            "Waiting ms": decimal(rank.waiting_ms),
            "Peak": size(rank.peak_bytes, "B"),
            "Note": words("straggler" * (rank.rank == distributed.straggler)),
        }
        for rank in shown
    )


def collectives_grid(collectives: list[Collective]) -> Grid:
    return Grid.of(
        {
            "Collective": words(each.name),
            "Size": size(each.size_bytes, "B"),
            "Mean ms": decimal(each.ms),
            "Algorithm bandwidth": size(each.algorithm_bytes_per_s, "B/s"),
            "Bus bandwidth": size(each.bus_bytes_per_s, "B/s"),
        }
        for each in collectives
    )
