"""Scopes, to which the profiler attributes work. Each pass numbers the scopes that it sees with a `scope_id`."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from benchsuite.results.profile import COMMUNICATION, REGION, Owner, Phase

FORWARD: tuple[Phase, ...] = ("forward",)
BACKWARD: tuple[Phase, ...] = ("backward",)
RECOMPUTE: tuple[Phase, ...] = ("recompute",)
DURING_BACKWARD = BACKWARD + RECOMPUTE
EVERY_PHASE = FORWARD + DURING_BACKWARD

# Layers are numbered from 0, in the order of named_modules(). These stand for what is outside the model.
UNATTRIBUTED, LOSS, OPTIMIZER, OTHER_MODEL, PROFILER, DATA = -1, -2, -3, -4, -5, -6
# `region_layer` and `communication_scope` add to these.
OUTSIDE_NAMES = {
    UNATTRIBUTED: "unattributed",
    LOSS: "loss",
    OPTIMIZER: "optimizer",
    OTHER_MODEL: "unattributed",
    DATA: "data",
}
_named_layers: dict[str, int] = {}

# Maps a field of `Layer` to a list with one value for each layer.
Columns = dict[str, list[Any]]


class Scope(NamedTuple):
    """A layer in one phase, called through one chain of layers.

    `chain` lists every layer whose totals include this work, outermost first and without repeats. So a shared module
    counts for the block that called it, and a recursive module counts once.
    """

    layer: int
    phase: Phase
    chain: tuple[int, ...]

    @property
    def owner(self) -> Owner:
        return self.layer if self.layer >= 0 else OUTSIDE_NAMES.get(self.layer, "unattributed")


OUTSIDE = Scope(UNATTRIBUTED, "forward", ())


def _named_layer(owner: str) -> int:
    layer = _named_layers.setdefault(owner, DATA - 1 - len(_named_layers))
    OUTSIDE_NAMES[layer] = owner
    return layer


def region_layer(name: str) -> int:
    """The number that stands for a region's own work. It is the same in every pass."""
    return _named_layer(REGION + name)


def is_loss_class(name: str) -> bool:
    """Whether a module of this class is the loss, if it is called outside the model."""
    return name.endswith("Loss")


def communication_scope(collective: str) -> Scope:
    return Scope(_named_layer(COMMUNICATION + collective), "forward", ())


def communication_in(own_ms: Mapping[Any, float]) -> dict[str, float]:
    """The time of each collective, from the time of each owner."""
    named = ((str(owner), ms) for owner, ms in own_ms.items())
    return {owner.removeprefix(COMMUNICATION): ms for owner, ms in named if owner.startswith(COMMUNICATION) and ms}


def column(
    scopes: Sequence[Scope], values: Sequence[Any], layers: int, phases: Container[Phase], *, own: bool = False
) -> list[Any]:
    """Sum the values of the scopes into one value for each layer."""
    totals = [0] * layers
    for (layer, phase, chain), value in zip(scopes, values, strict=False):
        if value and layer >= 0 and phase in phases:
            for member in (layer,) if own else chain:
                totals[member] += value
    return totals


def both_columns(
    name: str, scopes: Sequence[Scope], values: Sequence[Any], layers: int, phases: Container[Phase]
) -> Columns:
    """The inclusive column, and the matching `self_` column."""
    return {
        name: column(scopes, values, layers, phases),
        f"self_{name}": column(scopes, values, layers, phases, own=True),
    }


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many leading items two chains have in common."""
    length = 0
    for left, right in zip(first, second, strict=False):
        if left != right:
            break
        length += 1
    return length
