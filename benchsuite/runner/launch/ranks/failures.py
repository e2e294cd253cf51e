"""Names the rank that failed first, or that the others wait for."""

import re
from collections.abc import Mapping, Sequence

from benchsuite.runner.launch.pool import exit_text
from benchsuite.runner.messages import Death, Progress, RunError

# What a rank sees when another one has gone.
_OF_A_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|remote process exited|ncclRemoteError|Failed to recv|Read error",
    re.IGNORECASE,
)
MOST_NAMED = 4


def named(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = [f"rank {rank} on {hosts[rank]}" if hosts else f"rank {rank}" for rank in ranks[:MOST_NAMED]]
    return ", ".join(names) + f" and {len(ranks) - MOST_NAMED:,} more" * (len(ranks) > MOST_NAMED)


def is_of_a_peer(error: RunError) -> bool:
    return bool(_OF_A_PEER.search(str(error)))


def of_rank(rank: int, hosts: Sequence[str], error: RunError) -> RunError:
    if error.status == "unsupported":
        return error
    return RunError(error.status, f"{named([rank], hosts)}: {error}", script_steps=error.script_steps)


def of_death(death: Death, hosts: Sequence[str]) -> RunError:
    who = named([death.rank], hosts)
    if death.out_of_memory:
        return RunError("oom", f"{who} ran out of memory and the kernel killed it")
    return RunError("crashed", exit_text(who, death.exit_code))


def hang(pending: Sequence[int], progress: Mapping[int, Progress], hosts: Sequence[str]) -> str:
    """`pending` has the ranks that are not done, and `progress` the answers of those that still answer."""
    if silent := [rank for rank in pending if rank not in progress]:
        return f"{named(silent, hosts)} did not answer"
    order = {rank: (progress[rank].waits, progress[rank].collectives) for rank in pending}
    last = [rank for rank in pending if order[rank] == min(order.values())]
    first = progress[last[0]]
    if len(last) == len(hosts):
        return f"no rank was behind the others, and rank 0 was at {first.place}"
    text = f"{named(last, hosts)} was at {first.place}"
    if ahead := [progress[rank] for rank in pending if rank not in last]:
        return f"{text}, and the others waited at {ahead[0].place}"
    return f"{text}, and the others were done"
