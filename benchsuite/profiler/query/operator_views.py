"""The views whose rows are groups of operators: by name, by Python line, and by Python stack."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.profiler.render.nodes import Node, largest, own_part, total
from benchsuite.results.profile import Frame, Operator, Owner, ProfileRecord, Site

NO_LINE = "(no Python line)"
# A line in these packages says little about the user's model, so the line of a caller is preferred.
_LIBRARIES = ("torch/", "benchsuite/")
_SIZES = ("flops", "allocated_bytes", "net_bytes", "output_bytes")


def sites_of(profile: ProfileRecord) -> list[Site]:
    if profile.sites is None:
        raise UsageError("This profile has no Python lines. Make it with stacks=True, or run with --stacks.")
    return profile.sites


def operators_of(profile: ProfileRecord) -> list[Site]:
    """The operator pass's rows, with FLOPs and bytes from the stacks pass. If only the stacks pass ran, its rows."""
    if profile.outside_operators is None:
        if profile.sites is None:
            raise UsageError("This profile has no operators. Make it with operators=True, or run with --profile.")
        return profile.sites
    matching = defaultdict(list)
    for site in profile.sites or ():
        if site.samples:  # A site without samples is compiled code that ran eagerly.
            matching[site.owner, site.phase, site.name, *site.chain or ()].append(site)

    def joined(owner: Owner, operator: Operator) -> Site:
        same = matching[owner, operator.phase, operator.name, *operator.chain or ()]
        sizes = {name: total(getattr(site, name) for site in same) for name in _SIZES}
        peak_bytes = largest(site.peak_bytes for site in same)
        return Site(**asdict(operator) | (sizes if same else {}), owner=owner, stack=[], peak_bytes=peak_bytes)

    inside = [joined(index, row) for index, layer in enumerate(profile.layers) for row in layer.operators or ()]
    return inside + [joined(owner, row) for owner, rows in profile.outside_operators.items() for row in rows]


def calling_frame(site: Site, frames: Sequence[Frame]) -> Frame | None:
    stack = [frames[number] for number in site.stack]
    own = [frame for frame in stack if not frame.short_file.startswith(_LIBRARIES)]
    return (own or stack)[-1] if stack else None


def frame_name(frame: Frame | None) -> str:
    return f"{frame.short_file}:{frame.line}:{frame.function}" if frame else NO_LINE


def _values(sites: Sequence[Site], frame: Frame | None = None) -> dict[str, Any]:
    return {
        "layers": len({site.owner for site in sites if isinstance(site.owner, int)}),
        "calls": total(site.calls for site in sites),
        "forward_ms": total(site.ms for site in sites if site.phase == "forward"),
        "backward_ms": total(site.ms for site in sites if site.phase != "forward"),
        "total_ms": total(site.ms for site in sites),
        "host_ms": total(site.host_ms for site in sites),
        "flops": total(site.flops for site in sites if site.phase != "recompute"),
        "allocated_bytes": total(site.allocated_bytes for site in sites),
        "peak_bytes": largest(site.peak_bytes for site in sites),
        "operators": sorted({site.name for site in sites}),
        "kernels": sorted({kernel for site in sites for kernel in site.kernels}) or None,
        "code": frame and frame.text,
        "file": frame and frame.file,
    }


def _row(name: str, sites: Sequence[Site], frame: Frame | None = None) -> Node:
    values = _values(sites, frame)
    return Node(name, values, own_part(values))


def by_operator(sites: Sequence[Site]) -> list[Node]:
    groups = defaultdict(list)
    for site in sites:
        groups[site.name].append(site)
    return [_row(name, group) for name, group in groups.items()]


def by_line(sites: Sequence[Site], frames: Sequence[Frame]) -> list[Node]:
    groups = defaultdict(list)
    for site in sites:
        groups[calling_frame(site, frames)].append(site)
    return [_row(frame_name(frame), group, frame) for frame, group in groups.items()]


def by_stack(sites: Sequence[Site], frames: Sequence[Frame], depth: int = 0) -> list[Node]:
    groups = defaultdict(list)
    for site in sites:
        groups[frames[site.stack[depth]] if site.stack else None].append(site)
    nodes = []
    for frame, group in groups.items():
        own = own_part(_values([site for site in group if len(site.stack) <= depth + 1]))
        children = by_stack([site for site in group if len(site.stack) > depth + 1], frames, depth + 1)
        values = _values(group, frame)
        values["self_ms"] = None if values["total_ms"] is None else own["total_ms"]
        nodes.append(Node(frame_name(frame), values, own, children))
    return nodes
