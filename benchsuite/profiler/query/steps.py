"""Replaces a profile's means with the times and calls of one step."""

from dataclasses import fields, replace
from typing import Any, TypeVar

from benchsuite.errors import UsageError
from benchsuite.profiler.scopes import (
    DURING_BACKWARD,
    FORWARD,
    RECOMPUTE,
    UNATTRIBUTED,
    Columns,
    Scope,
    column,
    communication_in,
)
from benchsuite.results.profile import COMMUNICATION, REGION, Layer, Operator, ProfileRecord, ScopeSamples
from benchsuite.results.units import NS_PER_MS

_O = TypeVar("_O", bound=Operator)
_OF_MEANS = [field.name for field in fields(Layer) if field.name.endswith(("_sd_ms", "_per_s", "headroom_ms", "bound"))]


def _operator(operator: _O, index: int) -> _O:
    if operator.samples is None:
        return operator
    calls, ms, host_ms = operator.samples[index]
    return replace(operator, calls=calls or 0, ms=ms, host_ms=host_ms)


def _columns(samples: list[ScopeSamples], index: int, layers: int) -> Columns:
    scopes = [Scope(s.owner if isinstance(s.owner, int) else UNATTRIBUTED, s.phase, tuple(s.chain)) for s in samples]
    columns = {"calls": column(scopes, [sample.calls[index] for sample in samples], layers, FORWARD, own=True)}
    for side, series in (("", [s.ns for s in samples]), ("host_", [s.host_ns for s in samples])):
        ms = [ns[index] / NS_PER_MS if ns else 0.0 for ns in series]
        for name, phases in (("forward", FORWARD), ("backward", DURING_BACKWARD), ("recompute", RECOMPUTE)):
            columns[f"{side}{name}_ms"] = column(scopes, ms, layers, phases)
            columns[f"{side}self_{name}_ms"] = column(scopes, ms, layers, phases, own=True)
    return columns


def _outside(profile: ProfileRecord, samples: list[ScopeSamples], index: int, step_ms: float) -> dict[str, Any]:
    if profile.outside_ms is None:
        return {}
    own_ms = dict.fromkeys([*profile.outside_parts, "unattributed"], 0.0)
    busy_ms = data_ms = 0.0
    for sample in samples:
        ms = sample.ns[index] / NS_PER_MS if sample.ns else 0.0
        busy_ms += ms
        if isinstance(sample.owner, str):
            own_ms[sample.owner if sample.owner in own_ms else "unattributed"] += ms
        if sample.owner == "data":
            data_ms += sample.host_ns[index] / NS_PER_MS if sample.host_ns else ms
    if profile.device_idle_ms is not None:
        own_ms["device idle"] = step_ms - busy_ms
    plain = {name: ms for name, ms in own_ms.items() if not name.startswith((REGION, COMMUNICATION))}
    fields: dict[str, Any] = {f"{name.replace(' ', '_')}_ms": ms for name, ms in plain.items()}
    fields["communication_ms"] = communication_in(own_ms)
    regions = [
        replace(region, ms=None, host_ms=None, self_ms=own_ms.get(REGION + region.name)) for region in profile.regions
    ]
    data = {"data_ms": None if profile.data_ms is None else data_ms, "unattributed_lines": None}
    return fields | data | {"regions": regions, "outside_ms": sum(own_ms.values())}


def at_step(profile: ProfileRecord, number: int) -> ProfileRecord:
    """`number` counts from 1 in each pass. Values that are derived from the means become None."""
    if profile.samples is None:
        raise UsageError("This profile has only means. `benchsuite.profile` and `run` keep each step.")
    if not 1 <= number <= profile.steps:
        raise UsageError(f"There is no step {number}: the profile has steps 1 to {profile.steps}.")
    index, samples = number - 1, profile.samples.places
    columns = _columns(samples, index, len(profile.layers))
    layers = []
    for row, layer in enumerate(profile.layers):
        changes: dict[str, Any] = dict.fromkeys(_OF_MEANS)
        changes |= {name: values[row] for name, values in columns.items() if getattr(layer, name, None) is not None}
        changes |= {"calls": None} if layer.other_threads else {}  # The samples have only the profiled thread's.
        operators = layer.operators and [_operator(operator, index) for operator in layer.operators]
        layers.append(replace(layer, **changes, operators=operators))
    step_ms = profile.samples.step_ns[index] / NS_PER_MS
    outside = profile.outside_operators
    return replace(
        profile,
        step_ms=step_ms,
        step_sd_ms=None,
        layers=layers,
        outside_operators=outside and {owner: [_operator(o, index) for o in rows] for owner, rows in outside.items()},
        sites=profile.sites and [_operator(site, index) for site in profile.sites],
        **_outside(profile, samples, index, step_ms),
    )
