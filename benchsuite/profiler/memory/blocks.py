"""Blocks of memory, their kinds, and the sum of those that are alive at one moment. This file imports no torch."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from benchsuite.results.memory import Part, Peak, PeakKind, Stage


@dataclass(frozen=True, slots=True, eq=False)
class Visit:
    """An unbroken stay in one layer's own code, or in one stage outside the model. `owner` is the id() of a module."""

    stage: Stage
    owner: int | None = None
    # Whether the step has not called the model yet. What it makes then is the model's input.
    is_before_model: bool = False


BEFORE = Visit("setup")


class Claim(NamedTuple):
    """Says that a block is held as a parameter, a gradient or the like. `owner` is the id() of a module."""

    kind: PeakKind
    owner: int | None = None


@dataclass(slots=True, eq=False)
class Block:
    size: int
    made_in: Visit = BEFORE
    freed_in: Visit | None = None
    claim: Claim | None = None
    # The FILE:LINE that made it, if that was wanted.
    where: str | None = None

    def add_claim(self, claim: Claim) -> None:
        """The first claim stands, but a module's input may turn out to be a parameter."""
        if self.claim is None or (self.claim.kind == "inputs" and claim.kind != "inputs"):
            is_an_output = claim.kind == "inputs" and self.made_in.stage in ("forward", "loss")
            self.claim = None if is_an_output else claim

    def part(self) -> Claim:
        if self.claim:
            return self.claim
        visit = self.made_in
        if visit.stage == "setup":
            return Claim("other")
        if visit.stage == "data" or visit.is_before_model:
            return Claim("inputs")
        if visit.stage in ("forward", "loss") and self.freed_in is not visit:
            return Claim("activations", visit.owner)
        return Claim("temporary", visit.owner)


class Event(NamedTuple):
    """`sign` is 1 when the block is allocated, and -1 when it is freed."""

    block: Block
    sign: int


def peak_of(alive: Iterable[Block], paths: Mapping[int, str], moment: Visit) -> Peak:
    """`paths` has the path of each module, by its id()."""
    sizes: Counter[tuple[PeakKind, str | None]] = Counter()
    for block in alive:
        kind, owner = block.part()
        sizes[kind, paths.get(owner or 0)] += block.size
    parts = [Part(kind=kind, layer=layer, bytes=size) for (kind, layer), size in sizes.most_common() if size]
    return Peak(bytes=sizes.total(), parts=parts, stage=moment.stage, layer=paths.get(moment.owner or 0))


def highest(events: Sequence[Event], paths: Mapping[int, str], start: int = 0) -> Peak:
    """What is alive when the most is, after at least `start` events."""
    levels = [0, *accumulate(block.size * sign for block, sign in events)]
    count = max(range(start, len(levels)), key=levels.__getitem__)
    freed = {block for block, sign in events[:count] if sign < 0}
    alive = (block for block, _ in events[:count] if block not in freed)
    return peak_of(alive, paths, events[count - 1].block.made_in if count > start else Visit("outside"))


def levels_by_kind(events: Sequence[Event], start: int, counts: Sequence[int]) -> dict[PeakKind, list[int]]:
    """The bytes of each kind after each of these numbers of events from `start` on, which must not fall."""
    sizes: Counter[PeakKind] = Counter()
    rows, done = [], 0
    for count in (start + each for each in counts):
        for block, sign in events[done:count]:
            sizes[block.part().kind] += sign * block.size
        rows.append(sizes.copy())
        done = count
    return {kind: [row[kind] for row in rows] for kind in sizes if any(row[kind] for row in rows)}
