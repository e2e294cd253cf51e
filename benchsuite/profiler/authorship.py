"""Which slot made each autograd node. Nodes are numbered as they are made, so a slot's nodes are a range of numbers."""

from bisect import bisect_right
from collections import deque

# A graph that is left unused for this many rounds is forgotten, which bounds the memory of a long loop.
REMEMBERED_ROUNDS = 32
# The bound for a loop that builds graphs and neither runs backward nor calls step().
MAX_RANGES = 500_000


class Authorship:
    def __init__(self) -> None:
        self.starts: list[int] = []
        self.slots: list[int] = []
        self._rounds: deque[int] = deque(maxlen=REMEMBERED_ROUNDS)
        self._oldest_in_use = 0

    def stretch_of(self, node_number: int) -> int:
        """An index into `slots`, or -1 for a node that was made before the profiler or has been forgotten."""
        index = bisect_right(self.starts, node_number) - 1
        if node_number < self._oldest_in_use and index >= 0:
            self._oldest_in_use = node_number
        return index

    def end_round(self, next_number: int) -> None:
        """Forget the ranges before the oldest node that a recent round made or ran."""
        self._rounds.append(min(self._oldest_in_use, next_number))
        self._oldest_in_use = next_number
        if len(self._rounds) == REMEMBERED_ROUNDS:
            self._forget(max(bisect_right(self.starts, min(self._rounds)) - 1, 0))

    def trim(self) -> None:
        if len(self.starts) > MAX_RANGES:
            self._forget(MAX_RANGES // 2)

    def _forget(self, count: int) -> None:
        del self.starts[:count], self.slots[:count]
