"""Applies tfprof's options to a view. It uses no recursion, since a graph is as deep as its model is long."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchsuite.compat.tfprof._members import Member
from benchsuite.compat.tfprof._options import WORDS, Options
from benchsuite.compat.tfprof._records import FIGURES
from benchsuite.compat.tfprof._views import Entry
from benchsuite.errors import UsageError
from benchsuite.profiler.query.options import some_of
from benchsuite.profiler.render.nodes import largest, total

Figures = dict[str, Any]


@dataclass(eq=False)
class Shown:
    name: str
    members: list[Member]
    own: Figures
    total: Figures
    children: list["Shown"]

    def word(self, attribute: str) -> Any:
        """One of the attributes that are no figure."""
        return {
            "name": self.name,
            "devices": sorted({member.device for member in self.members if member.device}),
            "op_types": sorted({kind for member in self.members for kind in member.types}),
            "input_shapes": self.members[0].input_shapes if len(self.members) == 1 else None,
        }[attribute]


def _types(member: Member) -> tuple[str, ...]:
    return (*member.types, member.device) if member.device else member.types


def _added(parts: Sequence[Figures]) -> Figures:
    """A figure that applies to no part is absent. Peaks are not added, since they need not come at once."""
    sums = {}
    for figure in set().union(*parts):
        values = [part[figure] for part in parts if figure in part]
        known = (largest if figure == "peak_bytes" else total)(values)
        sums[figure] = None if None in values and not known else known
    return sums


def _ordered(nodes: list[Shown], attribute: str) -> list[Shown]:
    if attribute in WORDS:
        return sorted(nodes, key=lambda node: (node.word(attribute) or [], node.name))
    return sorted(nodes, key=lambda node: (-(node.total.get(attribute) or 0), node.name))


class Accountant:
    def __init__(self, top: Entry, options: Options) -> None:
        self._top, self._options = top, options
        self._entries = [top]
        for entry in self._entries:
            self._entries += entry.children
        members = [member for entry in self._entries for member in entry.members]
        self._measured = ["occurrence"] + [
            figure
            for figure in FIGURES
            if figure == "parameters" or any(member.figures.get(figure) is not None for member in members)
        ]
        types = sorted({kind for member in members for kind in _types(member)})
        self._accounted = options.matching("account", types)
        if not self._accounted:
            warnings.warn(f"account_type_regexes matches no type.{some_of(types)}", stacklevel=4)
        names = [entry.name for entry in self._entries]
        self._named = {kind: options.matching(kind, names) for kind in ("start", "show", "hide", "trim")}

    def check_measured(self, hint: str, uncounted: Sequence[str]) -> None:
        options = self._options
        for figure in dict.fromkeys([*options.least, options.order_by, *options.select]):
            if figure not in (*self._measured, *WORDS):
                raise UsageError(f"{figure} was not measured. {hint}")
            lacking = [
                m.name for e in self._entries for m in e.members if m.figures.get(figure, 0) is None and not m.covered
            ]
            if lacking := lacking + list(uncounted) * (figure == "float_ops"):
                warnings.warn(f"The totals of {figure} leave out some work.{some_of(lacking, 5)}", stacklevel=4)

    def _eligible(self, max_depth: int) -> set[Entry]:
        """Those that their names and depths allow. Depth counts from the node where showing starts."""
        named, depths = self._named, dict[Entry, int | None]({self._top: None})
        eligible, visible = set(), named["show"] - named["hide"]
        for entry in self._entries:
            if entry in depths:
                depth = depths[entry]
                depth = 0 if depth is None and entry.name in named["start"] else depth
                if depth is not None and depth <= max_depth and entry.name in visible:
                    eligible.add(entry)
                if entry.name not in named["trim"]:
                    depths |= dict.fromkeys(entry.children, None if depth is None else depth + 1)
        return eligible

    def shown(self, *, flat: bool) -> Shown:
        """In a `flat` view, max_depth is the number of rows."""
        options, measured = self._options, self._measured
        eligible = self._eligible(1 if flat else options.max_depth)
        totals: dict[Entry, Figures] = {}
        # Each entry, to the shown nodes that stand in its place: itself, or the children that move up.
        standing: dict[Entry, list[Shown]] = {}
        for entry in reversed(self._entries):
            members = [member for member in entry.members if not self._accounted.isdisjoint(_types(member))]
            own = _added([member.figures | {"occurrence": 1} for member in members])
            whole = totals[entry] = _added([own, *(totals[child] for child in entry.children)])
            standing[entry] = [node for child in entry.children for node in standing[child]]
            # What was not measured is not known to be too little.
            enough = all(
                whole.get(name, 0) is None or whole.get(name, 0) >= least for name, least in options.least.items()
            )
            if entry is self._top or (entry in eligible and whole and enough):
                children = _ordered(standing[entry], options.order_by)[: options.max_depth if flat else None]
                whole = _added([own, *(child.total for child in children)]) if options.displayed_only else whole
                standing[entry] = [Shown(entry.name, members, own, whole, children)]
        for node in (shown := standing[self._top]):
            node.own, node.total = ({f: figures.get(f, 0) for f in measured} for figures in (node.own, node.total))
            shown += node.children
        return standing[self._top][0]
