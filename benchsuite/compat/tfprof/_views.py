"""Builds the trees of tfprof's four views, before the options are applied."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchsuite.compat.tfprof._members import PARAMETER, Member
from benchsuite.profiler.query.layer_views import flow_of
from benchsuite.profiler.render.nodes import ROOT, name_of
from benchsuite.results.profile import ProfileRecord

TOP = "_TFProfRoot"


@dataclass(eq=False)
class Entry:
    name: str
    members: list[Member] = field(default_factory=list)
    children: list["Entry"] = field(default_factory=list)


def scope(members: Sequence[Member]) -> Entry:
    entries = {member.name: Entry(member.name, [member]) for member in members}
    for name, entry in entries.items():
        if name != ROOT:
            entries[name.rpartition(".")[0] or ROOT].children.append(entry)
    entries[ROOT].name = TOP
    return entries[ROOT]


def graph(members: Sequence[Member], profiles: Sequence[ProfileRecord]) -> Entry:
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


def op(members: Sequence[Member]) -> Entry:
    groups = defaultdict(list)
    for member in members:
        groups[member.types[0]].append(member)
    return Entry(TOP, children=[Entry(name, group) for name, group in groups.items()])


def code(members: Sequence[Member]) -> Entry:
    """Members without a Python stack, such as parameters, belong to the root."""
    entries: dict[tuple[str, ...], Entry] = {(): Entry(TOP)}
    for member in members:
        for length in range(1, len(member.stack) + 1):
            if (stack := member.stack[:length]) not in entries:
                entries[stack] = Entry(stack[-1])
                entries[stack[:-1]].children.append(entries[stack])
        entries[member.stack].members.append(member)
    return entries[()]
