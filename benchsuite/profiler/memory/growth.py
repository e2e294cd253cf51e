"""Finds the line whose tensors, or whose Python objects, stay alive from step to step."""

import gc
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from benchsuite import lockstep
from benchsuite.profiler.capture.lines import is_users_file
from benchsuite.profiler.memory import holders
from benchsuite.profiler.memory.blocks import BEFORE, Block
from benchsuite.profiler.memory.ledger import Ledger
from benchsuite.results.memory import MIN_LEAK_BYTES, Growth

# The first steps replace what was alive before, and make an optimizer's state.
SETTLING_STEPS = 2
MIN_STEPS = SETTLING_STEPS + 3
TRACEBACK_FRAMES = 12


class LineLedger(Ledger):
    """Counts the bytes that are alive on all devices, by the line that made them."""

    def __init__(self) -> None:
        super().__init__(lambda storage: storage.device.type != "meta", with_lines=True)
        self._by_line: Counter[str | None] = Counter()
        # After each step: the bytes in all. And the bytes by line, once settled and after the last step.
        self._levels: list[int] = []
        self._first: Counter[str | None] = Counter()
        self._last: Counter[str | None] = Counter()
        self.see(holders.python_objects().tensors, BEFORE)  # Otherwise a full queue would seem to grow.

    def allocated(self, block: Block) -> None:
        self._by_line[block.where] += block.size

    def freed(self, block: Block) -> None:
        super().freed(block)
        self._by_line[block.where] -= block.size

    def run_steps(self, step: Callable[[], object], seconds: float) -> None:
        ends_s = monotonic() + seconds
        while len(self._levels) < MIN_STEPS or lockstep.on_all(monotonic() < ends_s):
            self.visits.begin_step()
            step()
            gc.collect(1)  # Tensors in a cycle are not a leak.
            self._levels.append(self._by_line.total())
            self._last = self._by_line.copy()
            if len(self._levels) == SETTLING_STEPS:
                self._first = self._last

    def growth(self) -> Growth | None:
        """It grows if every step of the last third ends higher than all of the first third."""
        levels = self._levels[SETTLING_STEPS - 1 :]
        third = max(len(levels) // 3, 1)
        if len(levels) < 3 or min(levels[-third:]) <= max(levels[:third]):
            return None
        [(where, _)] = (self._last - self._first).most_common(1)
        return Growth(bytes_per_step=round((levels[-1] - levels[0]) / (len(levels) - 1)), where=where)

    def is_freed_again(self, where: str | None) -> bool:
        """Whether most of what that line had gained is gone by now, as at the end of an epoch."""
        return 2 * self._by_line[where] < self._last[where] - self._first[where]


def _line_of(frames: Iterable[Any]) -> str:
    innermost_first = list(frames)[::-1]
    frame = next((each for each in innermost_first if is_users_file(each.filename)), innermost_first[0])
    return f"{frame.filename}:{frame.lineno}"


def _python_growth(step: Callable[[], object], seconds: float) -> Growth | None:
    """For Python's objects and numpy's arrays."""

    def by_line() -> Counter[str]:
        gc.collect()
        sizes: Counter[str] = Counter()
        for each in tracemalloc.take_snapshot().statistics("traceback"):
            sizes[_line_of(each.traceback)] += each.size
        return sizes

    tracemalloc.start(TRACEBACK_FRAMES)
    try:
        for _ in range(SETTLING_STEPS):
            step()
        first, steps, ends_s = by_line(), 0, monotonic() + seconds / 2
        while steps < MIN_STEPS or lockstep.on_all(monotonic() < ends_s):
            step()
            steps += 1
        middle = by_line()
        for _ in range(steps):
            step()
        grown = (middle - first) & (by_line() - middle)  # A cache that has filled up does not grow in both halves.
    finally:
        tracemalloc.stop()
    where, size = grown.most_common(1)[0] if grown else (None, 0)
    return Growth(bytes_per_step=round(size / steps), where=where) if size >= MIN_LEAK_BYTES * steps else None


def find_growth(step: Callable[[], object], seconds: float) -> Growth | None:
    """It may be below MIN_LEAK_BYTES: a small tensor can keep a whole graph of autograd alive."""
    ledger = LineLedger()
    with ledger.attached():
        ledger.run_steps(step, seconds / 2)
    growth, ends_s = ledger.growth(), monotonic() + seconds
    if not lockstep.on_all(growth is None):
        while lockstep.on_all(monotonic() < ends_s):  # At full speed. The ledger still sees its blocks being freed.
            step()
    if growth and ledger.is_freed_again(growth.where):
        growth = None
    if lockstep.on_all(growth is None or growth.bytes_per_step < MIN_LEAK_BYTES):
        return _python_growth(step, seconds / 2) or growth
    return growth
