"""Checks that a result's numbers agree with each other, and that a stored profile has not been damaged."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import cache
from math import isclose
from operator import attrgetter
from typing import Any

from benchsuite.results.profile import COMMUNICATION, REGION, MemoryCurve, ProfileRecord
from benchsuite.results.result import Result

_OUTSIDE = ("data", "loss", "optimizer", "unattributed")
_MAX_VALUE = 1e30
# Two numbers that should be equal may differ by this share, because they are rounded or come from two clocks.
TOLERANCE = 0.005


def _within(indices: Iterable[Any], count: int) -> bool:
    return all(isinstance(index, int) and 0 <= index < count for index in indices)


@cache
def _unsigned(kind: Any) -> "attrgetter[Any]":
    """Only a net change in memory can be negative."""
    return attrgetter(*(field.name for field in fields(kind) if "net_" not in field.name))


def _numbers(record: Any) -> list[float]:
    return [value for value in _unsigned(record.__class__)(record) if type(value) in (int, float)]


def _checks(profile: ProfileRecord) -> Iterator[tuple[str, bool]]:
    layers, sites, functions = profile.layers, profile.sites or [], profile.call_graph or []
    paths = [layer.path for layer in layers]
    yield "its layers lack a root or repeat a path", paths[:1] == [""] and len(set(paths)) == len(paths)
    divisors = [
        profile.steps,
        profile.step_ms,
        profile.clean_step_ms,
        *(_numbers(profile.limits) if profile.limits else ()),
    ]
    yield "its step or a limit is not above zero", all(value is None or value > 0 for value in divisors)
    yield "its clean step has no slowdown", (profile.clean_step_ms is None) == (profile.slowdown is None)

    owned = [*(layer.operators or [] for layer in layers), *(profile.outside_operators or {}).values()]
    operators = [*sites, *(operator for rows in owned for operator in rows)]
    calls = [each for function in functions for each in (function.figures, *function.callers)]
    scopes = profile.samples.places if profile.samples else []
    series: list[Any] = [
        each for scope in scopes for each in (scope.calls, scope.ns, scope.host_ns) if each is not None
    ]
    series += [profile.samples.step_ns] if profile.samples else []
    samples: list[Any] = [operator.samples for operator in operators if operator.samples is not None]
    curve = profile.memory_curve or MemoryCurve(at=[], held_bytes=[], owners=[], phases=[])
    lists: tuple[list[Any], ...] = (
        curve.at,
        curve.held_bytes,
        curve.owners,
        curve.phases,
        *curve.bytes_by_kind.values(),
    )
    yield "its memory curve has lists of different lengths", len(set(map(len, lists))) == 1
    activity = profile.device_activity or []
    records = (profile, *layers, *operators, *calls, *activity, *profile.regions, *(profile.unattributed_lines or ()))
    numbers = [number for record in records for number in _numbers(record)]
    numbers += (value or 0 for values in (*series, *(row for rows in samples for row in rows)) for value in values)
    numbers += (*curve.at, *curve.held_bytes, *profile.communication_ms.values())
    yield "a value is negative or too large", all(-1e-6 < number < _MAX_VALUE for number in numbers)
    yield "it does not have one sample for each step", all(len(each) == profile.steps for each in (*series, *samples))
    yield "an operator's sample does not have three values", all(len(row) == 3 for rows in samples for row in rows)

    owners = (*(each.owner for each in scopes), *(each.owner for each in sites), *(each.owner for each in activity))
    owners += (*curve.owners,)
    named: list[Any] = [
        owner for owner in owners if owner not in _OUTSIDE and not str(owner).startswith((REGION, COMMUNICATION))
    ]
    named += (index for chain in (*(s.chain for s in scopes), *(o.chain for o in operators)) for index in chain or ())
    named += (index for flow in profile.flow or () for index in (flow.layer, *flow.inputs))
    named += (index for group in profile.fused for index in (group.owner, *group.layers))
    named += (index for each in profile.graph_breaks for index in each.layers)
    yield "it refers to a missing layer", _within(named, len(layers))
    yield "it refers to a missing line", all(_within(site.stack, len(profile.frames or ())) for site in sites)
    yield "it refers to a missing function", _within((each.function for each in calls), len(functions))


def damage_in(profile: ProfileRecord) -> str | None:
    return next((fault for fault, passed in _checks(profile) if not passed), None)


def _contradiction_in(profile: ProfileRecord) -> str | None:
    step_ms, layers = profile.step_ms, profile.layers
    if profile.outside_ms is not None:
        parts_ms = sum(layer.self_ms or 0.0 for layer in layers) + sum(profile.outside_parts.values())
        if not isclose(parts_ms, step_ms, rel_tol=TOLERANCE):
            return f"its parts add up to {parts_ms:,.3f} ms, but its step has {step_ms:,.3f} ms"
    times_ms = [(layer.path or "the model", ms) for layer in layers for ms in (layer.total_ms, layer.headroom_ms)]
    for name, ms in (*times_ms, *((f"region {region.name}", region.ms) for region in profile.regions)):
        if ms and ms > (1 + TOLERANCE) * step_ms:
            return f"{name} has {ms:,.3f} ms, but the whole step has {step_ms:,.3f} ms"
    if profile.clean_step_ms and not isclose(profile.slowdown or 0, step_ms / profile.clean_step_ms, rel_tol=TOLERANCE):
        return "its slowdown is not the ratio of its two step times"
    return None


def checked(result: Result) -> Result:
    """Leave out each number that contradicts the others, and say so. Call this on a new result, before it is stored."""
    texts, timing = [], result.timing
    if result.profile and (cause := _contradiction_in(result.profile)):
        texts.append(f"The profile is left out, because {cause}.")
        result = replace(result, profile=None)
    if result.peak and sum(part.bytes for part in result.peak.parts) != result.peak.bytes:
        texts.append("What is alive at the peak is left out, because its parts do not add up.")
        result = replace(result, peak=None)
    samples = timing and timing.samples_per_s and timing.samples_per_s * timing.step_ms / 1000
    if timing and samples and not isclose(samples, result.samples_per_step or samples, rel_tol=TOLERANCE):
        texts.append("The throughput is left out, because it is not the samples in a step divided by its time.")
        result = replace(result, timing=replace(timing, samples_per_s=None, throughput=None, throughput_unit=None))
    codes = [*result.warning_codes, *("contradiction" for _ in texts)]
    return replace(result, warnings=[*result.warnings, *texts], warning_codes=codes)
