"""A model of CUDA's caching allocator, with the sizes of c10/core/AllocatorConfig.h. This file imports no torch."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

MIB = 2**20
MIN_BLOCK = 512
# Requests up to SMALL_REQUEST share segments of SMALL_SEGMENT, and those below LARGE_REQUEST share ones of
# LARGE_SEGMENT. Larger ones get a segment of their own size, rounded up to SMALL_SEGMENT.
SMALL_REQUEST, SMALL_SEGMENT, LARGE_REQUEST, LARGE_SEGMENT = MIB, 2 * MIB, 10 * MIB, 20 * MIB


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Pool(NamedTuple):
    """A free block serves only requests of its own kind of size, on the stream that first asked for it."""

    stream: object
    is_small: bool


@dataclass(slots=True, eq=False)
class Span:
    """A block of a segment. `before` and `after` are its neighbours there."""

    address: int
    size: int
    pool: Pool
    is_free: bool = True
    before: "Span | None" = None
    after: "Span | None" = None


def _order(span: Span) -> tuple[int, int]:
    return span.size, span.address


class CachingAllocator:
    """With `expandable`, each pool is one segment that grows."""

    def __init__(self, *, expandable: bool = False) -> None:
        self.reserved_bytes = self.peak_reserved_bytes = self._next_address = 0
        self._expandable = expandable
        self._free: dict[Pool, list[Span]] = defaultdict(list)
        # Of each pool: an empty span that marks the end of its last segment.
        self._ends: dict[Pool, Span] = {}

    def allocate(self, requested: int, stream: object = None) -> Span:
        """Take the smallest free block that is large enough. A rest that is too small to be useful stays with it."""
        size = _rounded(requested, MIN_BLOCK)
        pool = Pool(stream, size <= SMALL_REQUEST)
        free = self._free[pool]
        if not free or free[-1].size < size:
            self._reserve(size, pool)
        span = free.pop(bisect_left(free, (size, 0), key=_order))
        rest = span.size - size
        if rest >= MIN_BLOCK if pool.is_small or self._expandable else rest > SMALL_REQUEST:
            following = Span(span.address + size, rest, pool, before=span, after=span.after)
            if span.after:
                span.after.before = following
            span.size, span.after = size, following
            insort(free, following, key=_order)
        span.is_free = False
        return span

    def _reserve(self, size: int, pool: Pool) -> None:
        last = end.before if self._expandable and (end := self._ends.get(pool)) else None
        if pool.is_small or self._expandable or size < LARGE_REQUEST:
            missing = size - (last.size if last and last.is_free else 0)
            size = _rounded(missing, SMALL_SEGMENT if pool.is_small else LARGE_SEGMENT)
        else:
            size = _rounded(size, SMALL_SEGMENT)
        span = Span(self._next_address, size, pool, before=last)
        if last:
            last.after = span
        if self._expandable:
            span.after = self._ends[pool] = Span(0, 0, pool, is_free=False, before=span)
        self._next_address += size
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self.free(span)

    def free(self, span: Span) -> None:
        """Merge it with its free neighbours."""
        free = self._free[span.pool]
        if (before := span.before) and before.is_free:
            del free[bisect_left(free, _order(before), key=_order)]
            span.address, span.size, span.before = before.address, before.size + span.size, before.before
            if span.before:
                span.before.after = span
        if (after := span.after) and after.is_free:
            del free[bisect_left(free, _order(after), key=_order)]
            span.size, span.after = span.size + after.size, after.after
            if span.after:
                span.after.before = span
        span.is_free = True
        insort(free, span, key=_order)

    def empty_cache(self) -> None:
        """Give back each segment that is wholly free."""
        for free in self._free.values():
            self.reserved_bytes -= sum(span.size for span in free if not (span.before or span.after))
            free[:] = [span for span in free if span.before or span.after]
