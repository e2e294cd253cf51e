"""Which slot made each autograd node. Nodes are numbered as they are made, so a slot's nodes are a range of numbers."""

from bisect import bisect_left, bisect_right
from collections import deque

# A graph is remembered for this many further steps or backward passes, which bounds the memory of a long loop.
REMEMBERED_ROUNDS = 32
# The bound for a loop that builds graphs and neither runs backward nor calls step().
MAX_RANGES = 500_000


class Authorship:
    def __init__(self) -> None:
        self.starts: list[int] = []
        self.slots: list[int] = []
        self._rounds: deque[int] = deque(maxlen=REMEMBERED_ROUNDS)

    def slot_of(self, node_number: int) -> int | None:
        index = bisect_right(self.starts, node_number)
        return self.slots[index - 1] if index else None

    def end_round(self, next_number: int) -> None:
        if not self._rounds or self._rounds[-1] != next_number:
            self._rounds.append(next_number)
            if len(self._rounds) == REMEMBERED_ROUNDS:
                self._forget(bisect_left(self.starts, self._rounds[0]))

    def trim(self) -> None:
        if len(self.starts) > MAX_RANGES:
            self._forget(MAX_RANGES // 2)

    def _forget(self, count: int) -> None:
        del self.starts[:count], self.slots[:count]
