"""Decisions that all ranks must make alike, such as the number of steps. A process that is no rank decides alone.

They go through the job's store. A collective could be mistaken for one of the model's own.
"""

from itertools import count
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

_joined: "list[tuple[Store, int, int]]" = []
_decisions = count()


def join(store: "Store", rank: int, ranks: int) -> None:
    _joined.append((store, rank, ranks))


def rank() -> int:
    return _joined[0][1] if _joined else 0


def mean(value: int) -> float:
    """Waits for all ranks."""
    if not _joined:
        return value
    (store, _, ranks), key = _joined[0], str(next(_decisions))
    store.add(f"{key}/sum", value)
    if store.add(f"{key}/arrived", 1) == ranks:
        store.set(f"{key}/total", str(store.add(f"{key}/sum", 0)))
    total = int(store.get(f"{key}/total"))
    if store.add(f"{key}/left", 1) == ranks:
        for name in ("sum", "arrived", "total", "left"):
            store.delete_key(f"{key}/{name}")
    return total / ranks


def on_all(is_true: bool) -> bool:
    return mean(int(is_true)) == 1


def of_first_rank(value: int) -> int:
    """Rank 0's value. Only its profile is kept, so it decides which steps all ranks repeat."""
    return round(mean(value * _joined[0][2] if rank() == 0 else 0)) if _joined else value
