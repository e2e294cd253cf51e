"""What is alive at a peak: a row for each kind, with the layers that hold the most of it."""

import re
from collections import Counter
from collections.abc import Iterator

from benchsuite.document.table import Cell, Table, byte_size, percent, words
from benchsuite.results.memory import Part, Peak, PeakKind
from benchsuite.results.units import printable, scaled

SCREEN_LAYERS = 2
_STAGES = {
    "setup": "before the first step",
    "data": "while loading data",
    "loss": "in the loss",
    "optimizer": "in the optimizer",
    "outside": "outside the model",
}


def layer_name(layer: str | None) -> str:
    return "(no layer)" if layer is None else printable(layer) or "(the model)"


def moment(peak: Peak) -> str:
    """Such as "in the backward of layer1.0.conv2"."""
    if peak.stage in ("forward", "backward"):
        return (
            f"in {peak.stage}"
            if peak.layer is None
            else f"in the {peak.stage} of {printable(peak.layer) or 'the model'}"
        )
    return _STAGES.get(peak.stage or "", "")


def _folded(parts: list[Part], kind: PeakKind) -> Iterator[tuple[str, int]]:
    """The same layer of each numbered block counts together, unless one stands out."""
    groups: dict[str, list[Part]] = {}
    for part in (part for part in parts if part.kind == kind):
        groups.setdefault(re.sub(r"(?<![^.])\d+(?=\.)", "*", layer_name(part.layer)), []).append(part)
    sizes: Counter[str] = Counter()
    for pattern, members in groups.items():
        largest = max(members, key=lambda part: part.bytes)
        rest = sum(part.bytes for part in members) - largest.bytes
        if largest.bytes > rest:
            sizes.update({layer_name(part.layer): part.bytes for part in members})
        else:
            sizes[f"{pattern} ×{len(members)}"] = largest.bytes + rest
    yield from sizes.most_common()


def kinds_table(peak: Peak, layers: int = SCREEN_LAYERS) -> Table:
    rows = []
    for kind, size in peak.by_kind().items():
        largest = [f"{name} {scaled(size, 'B')}" for name, size in _folded(peak.parts, kind)][:layers]
        cells = {"Kind": Cell(kind, own=True), "Size": byte_size(size), "Share": percent(size / peak.bytes)}
        rows.append(cells | {"Largest layers": words(", ".join(largest))})
    return Table.of(rows, compact=True).named("Memory by kind")


def parts_table(peak: Peak, rows: int | None) -> Table:
    records = (
        {
            "Layer": words(layer_name(part.layer)),
            "Kind": Cell(part.kind, own=True),
            "Size": byte_size(part.bytes),
            "Share": percent(part.bytes / peak.bytes),
        }
        for part in peak.parts[:rows]
    )
    return Table.of(records, compact=True).named("Memory by layer", has_filter=True)


def heading(peak: Peak) -> str:
    return f"Alive at the peak: {scaled(peak.bytes, 'B')} {moment(peak)}".rstrip()
