"""tfprof's graph: modules, parameters and operators, read from a model and its profiles, and the tree of each view."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from benchsuite.compat.tfprof._options import TRAINABLE
from benchsuite.compat.tfprof._records import OpLogProto
from benchsuite.errors import UsageError, did_you_mean
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.query.layer_views import flow_of, own_values
from benchsuite.profiler.query.operator_views import frame_name, operators_of, sites_of
from benchsuite.profiler.render.nodes import ROOT, largest, name_of, total
from benchsuite.results.profile import ProfileRecord

PARAMETER, LOGGED = "Parameter", "(op_log)"
TOP = "_TFProfRoot"


@dataclass(frozen=True)
class Member:
    """A metric that is absent from `metrics` does not apply, and one that is None was not measured."""

    name: str
    # The name of this module, or of the module that it belongs to.
    module: str
    # Its own type comes first.
    types: tuple[str, ...]
    device: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    input_shapes: list[list[int]] | None = None
    stack: tuple[str, ...] = ()
    # It ran inside a compiled region, and the region's metrics include it.
    covered: bool = False


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """With the paths of a profile, which leave out the wrappers of torch.compile."""
    tree = Tree(model)
    return list(zip(tree.paths, tree.modules, strict=True))


def parameters(model: nn.Module) -> Iterator[Member]:
    for whole_name, parameter in model.named_parameters():
        name = whole_name.replace("_orig_mod.", "")
        types = (PARAMETER, TRAINABLE) if parameter.requires_grad else (PARAMETER,)
        count = None if nn.parameter.is_lazy(parameter) else parameter.numel()
        yield Member(name, name.rpartition(".")[0] or ROOT, types, str(parameter.device), {"parameters": count})


def bare_modules(model: nn.Module) -> list[Member]:
    """The modules when there is no profile. Their FLOPs can then only come from an op log."""
    named = ((path or ROOT, type(module).__name__) for path, module in named_layers(model))
    return [Member(name, name, (kind,), metrics={"float_ops": None}) for name, kind in named]


def _times(profile: ProfileRecord, ms: float | None, host_ms: float | None) -> dict[str, float | None]:
    micros, host_micros = (None if value is None else 1000 * value for value in (ms, host_ms))
    if profile.device == "cpu":
        return {"exec_micros": micros, "cpu_exec_micros": micros}
    return {"exec_micros": micros, "cpu_exec_micros": host_micros, "accelerator_exec_micros": micros}


def modules(profile: ProfileRecord) -> Iterator[Member]:
    written: dict[int | str, list[int | None]] = defaultdict(list)
    for site in profile.sites or ():
        written[site.owner] += [site.output_bytes] if site.phase == "forward" else []
    for index, layer in enumerate(profile.layers):
        own = own_values([layer])
        metrics = _times(profile, own["total_ms"], own["host_ms"]) | {
            "run_count": layer.calls,
            "requested_bytes": layer.self_allocated_bytes,
            "peak_bytes": layer.self_peak_bytes,
            "residual_bytes": layer.self_net_bytes,
            "output_bytes": None if profile.sites is None else total([0, *written[index]]),
            "float_ops": None if layer.uncounted and not own["flops"] else own["flops"],
        }
        name, covered = name_of(layer), layer.calls is None
        metrics = dict.fromkeys(metrics) if covered else metrics
        yield Member(name, name, (layer.type,), profile.device, metrics, layer.input_shapes, covered=covered)


def operators(profile: ProfileRecord, *, by_stack: bool) -> Iterator[Member]:
    """The model's operators. As in the other views, the loss and the optimizer are left out."""
    frames = profile.frames or []
    # Only the stacks pass has FLOPs and bytes for every operator. Only the operator pass times compiled code.
    by_stack |= profile.sites is not None and all(site.samples for site in profile.sites)
    for site in sites_of(profile) if by_stack else operators_of(profile):
        if isinstance(site.owner, int):
            layer = profile.layers[site.owner]
            metrics = _times(profile, site.ms, site.host_ms) | {
                "run_count": site.calls,
                "requested_bytes": site.allocated_bytes,
                "peak_bytes": site.peak_bytes,
                "residual_bytes": site.net_bytes,
                "output_bytes": site.output_bytes,
                "float_ops": 0 if site.phase == "recompute" and site.flops else site.flops,
            }
            name = f"{name_of(layer)}/{site.phase}/{site.name}"
            stack = tuple(frame_name(frames[number]) for number in site.stack)
            yield Member(name, name_of(layer), (site.name, layer.type), profile.device, metrics, None, stack)


def mean(steps: Sequence[Sequence[Member]]) -> list[Member]:
    """Average over the steps. A member that is missing from a step counts as 0 there."""
    groups = defaultdict(list)
    for members in steps:
        for member in members:
            groups[member.name, member.stack].append(member)

    def averaged(metric: str, values: list[Any]) -> Any:
        if None in values or metric == "peak_bytes":
            return None if None in values else largest(values)
        return sum(values) // len(steps) if sum(values) % len(steps) == 0 else sum(values) / len(steps)

    return [
        replace(first, metrics={f: averaged(f, [m.metrics.get(f) for m in (first, *rest)]) for f in first.metrics})
        for first, *rest in groups.values()
    ]


def check_log(op_log: OpLogProto, model: nn.Module) -> None:
    if not isinstance(op_log, OpLogProto):
        raise UsageError(f"op_log must be an OpLogProto, not {op_log!r}.")
    names = [member.name for member in (*bare_modules(model), *parameters(model))]
    for name in {entry.name for entry in op_log.log_entries}.difference(names):
        raise UsageError(f"op_log names {name!r}, which is not a module or parameter.{did_you_mean(name, names)}")


def with_log(members: Sequence[Member], op_log: OpLogProto) -> list[Member]:
    """Apply the op log. An entry's FLOPs replace its module's own, and all go to the operator with the most FLOPs."""
    logged = list(members)
    by_name: Mapping[str, list[int]] = defaultdict(list)
    for index, member in enumerate(members):
        by_name[member.name if member.types[0] == PARAMETER else member.module].append(index)
    for entry in op_log.log_entries:
        indices = sorted(by_name[entry.name], key=lambda index: -(logged[index].metrics.get("float_ops") or 0))
        if not indices and entry.float_ops:  # It ran no operator of its own.
            logged.append(
                Member(entry.name, entry.name, (LOGGED, *entry.types), metrics={"float_ops": entry.float_ops})
            )
        for rank, index in enumerate(indices):
            member = logged[index]
            flops = {} if entry.float_ops is None else {"float_ops": 0 if rank else entry.float_ops}
            types = tuple(dict.fromkeys([*member.types, *entry.types]))
            logged[index] = replace(member, types=types, metrics=member.metrics | flops)
    return logged


@dataclass(eq=False)
class Entry:
    name: str
    members: list[Member] = field(default_factory=list)
    children: list["Entry"] = field(default_factory=list)


def _scope_tree(members: Sequence[Member]) -> Entry:
    entries = {member.name: Entry(member.name, [member]) for member in members}
    for name, entry in entries.items():
        if name != ROOT:
            entries[name.rpartition(".")[0] or ROOT].children.append(entry)
    entries[ROOT].name = TOP
    return entries[ROOT]


def _graph_tree(members: Sequence[Member], profiles: Sequence[ProfileRecord]) -> Entry:
    """Put each node under its consumer that is closest to an output, so that totals count it only once."""
    inputs: dict[str, list[str]] = defaultdict(list)
    for profile in profiles:
        for flow in flow_of(profile):
            inputs[name_of(profile.layers[flow.layer])] += (name_of(profile.layers[source]) for source in flow.inputs)
    read = {name for names in inputs.values() for name in names}
    outputs_first = [*(name for name in inputs if name not in read), *reversed(inputs)]
    for member in members:
        inputs[member.module] += [member.name] if member.types[0] == PARAMETER else []
    unplaced = {member.name: Entry(member.name, [member]) for member in members}
    top = Entry(TOP)
    for name in [*outputs_first, *unplaced]:
        if name in unplaced:
            top.children.append(unplaced.pop(name))
            reached = top.children[-1:]
            for entry in reached:
                entry.children = [unplaced.pop(each) for each in dict.fromkeys(inputs[entry.name]) if each in unplaced]
                reached += entry.children
    return top


def _op_tree(members: Sequence[Member]) -> Entry:
    groups = defaultdict(list)
    for member in members:
        groups[member.types[0]].append(member)
    return Entry(TOP, children=[Entry(name, group) for name, group in groups.items()])


def _code_tree(members: Sequence[Member]) -> Entry:
    """Members without a Python stack, such as parameters, belong to the root."""
    entries: dict[tuple[str, ...], Entry] = {(): Entry(TOP)}
    for member in members:
        for length in range(1, len(member.stack) + 1):
            if (stack := member.stack[:length]) not in entries:
                entries[stack] = Entry(stack[-1])
                entries[stack[:-1]].children.append(entries[stack])
        entries[member.stack].members.append(member)
    return entries[()]


def tree_of(view: str, members: Sequence[Member], profiles: Sequence[ProfileRecord]) -> Entry:
    """Build the tree of a view, before the options are applied."""
    if view == "graph":
        return _graph_tree(members, profiles)
    return {"scope": _scope_tree, "op": _op_tree, "code": _code_tree}[view](members)
