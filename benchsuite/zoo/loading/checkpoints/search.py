"""Finds the one reading of a checkpoint that fits a model, and builds the model from it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchsuite.errors import UsageError, one_line
from benchsuite.zoo.loading.checkpoints import StateDict
from benchsuite.zoo.loading.checkpoints.contents import MAX_DEPTH, Entry, Key, entries_of, is_tensor, some_of
from benchsuite.zoo.loading.checkpoints.fit import (
    STEP_COUNT,
    DoesNotFit,
    Layout,
    check_not_quantized,
    have_same_values,
    is_fp8,
    quantized,
)
from benchsuite.zoo.loading.checkpoints.formats import read_checkpoint
from benchsuite.zoo.loading.checkpoints.readings import Reading, plain_readings, renamed_readings
from benchsuite.zoo.loading.files import split_place

# Only the model can say if it converts a reading's keys, and each try builds it.
MAX_TRIES = 12
BuildFrom = Callable[[StateDict], nn.Module]


def build_with(
    weights: Path, build: Callable[[], nn.Module], build_from: BuildFrom, warnings: list[str], *, converts: bool
) -> nn.Module:
    """`build` shows the model's keys. `converts` is for a user's own `build_from`, which may want any keys."""
    path, place = split_place(weights)
    saved = read_checkpoint(path)
    default = _default_reading(saved) if place is None else None
    refusal = None
    was_tried = False
    if default and (converts or _is_plain_state_dict(saved)):
        was_tried = converts or default.keys() == saved.keys()
        try:
            return build_from(default if converts else dict(saved))
        except DoesNotFit as error:
            refusal = DoesNotFit(error.cause)
        except (KeyError, RuntimeError) as error:  # From a user's own call of load_state_dict.
            if not converts or isinstance(error, NotImplementedError):
                raise
            refusal = DoesNotFit(one_line(error))
    layout = Layout(build())
    entries = _entries(saved, layout, path, place)
    renamed = list(renamed_readings(entries, layout))
    fitting = [reading for reading in renamed if not _refusal(layout.check, reading)]
    fitting += _converted([*plain_readings(entries), *renamed], fitting, layout, build_from)
    different = _different([reading for reading in fitting if reading.name == place] or fitting)
    if len(different) == 1:
        try:
            module = build_from(different[0].state)
        except DoesNotFit as error:
            refusal, different = DoesNotFit(error.cause), []
        else:
            warnings += _left_out(entries, fitting, different[0], layout)
            return module
    if default and not was_tried:
        with suppress(DoesNotFit):
            module = build_from(default)
            if different:
                values = set(map(id, default.values()))
                used = max(different, key=lambda one: sum(id(value) in values for value in one.state.values()))
                warnings.append(_choices(path, different, used))
            return module
    if different:
        raise UsageError(f"--weights: {_choices(path, different)}")
    raise _explained(entries, renamed, layout, refusal)


def _choices(path: Path, readings: list[Reading], used: Reading | None = None) -> str:
    example = next(reading for reading in reversed(readings) if reading is not used)
    return (
        f"{path.name} has {len(readings)} different sets of weights that fit this model:"
        f" {some_of([reading.label for reading in readings])}.{f' This run used {used.label}.' if used else ''}"
        f" Choose one as in --weights {path.name}:{example.name}"
    )


def _is_plain_state_dict(saved: Mapping[Any, Any]) -> bool:
    return all(isinstance(value, Tensor) and not is_fp8(value) for value in saved.values())


def _default_reading(saved: Any) -> StateDict | None:
    """The only reading that the first release made. The search does not use it.

    It keeps that release's programs working: it decides between readings, and a user's own `build_from` gets it.
    """
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(saved, dict) and isinstance(saved.get(key), dict):
            saved = saved[key]
    if not (isinstance(saved, dict) and all(isinstance(key, str) for key in saved)):
        return None
    for prefix in ("_orig_mod.", "module.", "_orig_mod."):
        if all(key.startswith(prefix) for key in saved):
            saved = {key.removeprefix(prefix): value for key, value in saved.items()}
    return dict(saved)


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]


def _entries(saved: Any, layout: Layout, path: Path, place: str | None) -> list[Entry]:
    """The tensors at the place that the user chose, and the other values that the model saves, such as extra state."""
    not_tensors = {_last_name(key) for key in layout.keys if key not in layout.dtypes}
    entries = list(entries_of(saved, lambda key: key[-1] in not_tensors))
    if not entries:
        raise UsageError(f"--weights: {path} has no torch tensor in its first {MAX_DEPTH} levels.")
    _check_no_scales(saved, entries, layout)
    if not place:
        return entries
    start = tuple(place.split("."))
    # The chosen keys count as a dict of their own.
    chosen = [Entry(one.key, max(one.holder, start, key=len), one.value) for one in entries if _starts(one.key, start)]
    if not chosen:
        places = dict.fromkeys(".".join(entry.key[: len(entry.holder) or 1]) for entry in entries)
        raise UsageError(f"--weights: {path.name} has no tensor under {place}. It has {some_of(places)}.")
    return chosen


def _starts(key: Key, start: Key) -> bool:
    return key[: len(start)] == start


def _check_no_scales(saved: Any, entries: list[Entry], layout: Layout) -> None:
    """fp8 weights are right as they are, unless the file has scales for them."""
    names = set(map(_last_name, layout.parameters))
    weight = next((entry for entry in entries if is_fp8(entry.value) and entry.key[-1] in names), None)
    if weight and weight.value.dtype not in layout.dtypes.values():
        own = {name for key in layout.keys for name in key.split(".")}

        def is_scale(key: Key) -> bool:
            return any("scale" in name.lower() and name not in own for name in key)

        if any(is_scale(entry.key) for entry in entries_of(saved, is_scale)):
            raise quantized(weight.name, weight.value)


def _refusal(attempt: Callable[[StateDict], object], reading: Reading) -> DoesNotFit | None:
    try:
        attempt(reading.state)
    except DoesNotFit as error:
        return DoesNotFit(error.cause)  # The error's traceback would keep the module in memory.
    return None


def _converted(readings: list[Reading], fitting: list[Reading], layout: Layout, build_from: BuildFrom) -> list[Reading]:
    """The other readings that the model accepts, because it or its library converts their keys."""
    names = set(map(_last_name, layout.keys))
    found: list[Reading] = []
    tried: list[dict[str, Entry]] = []

    def is_worth_a_try(reading: Reading) -> bool:
        weights = [one.value for one in reading.entries.values() if one.key[-1] in names]
        if 2 * sum(weight.numel() for weight in weights if isinstance(weight, Tensor)) < layout.size:
            return False
        entries = set(reading.entries.values())
        overlaps = any(not entries.isdisjoint(other.entries.values()) for other in (*fitting, *found))
        return not overlaps and reading.entries not in tried

    for reading in islice(filter(is_worth_a_try, sorted(readings, key=lambda one: len(one.place))), MAX_TRIES):
        tried.append(reading.entries)
        if not _refusal(build_from, reading):
            found.append(reading)
    return found


def _different(readings: list[Reading]) -> list[Reading]:
    """Leaves out each reading that has the values of an earlier one."""

    def are_equal(one: StateDict, other: StateDict) -> bool:
        keys = [key for key in one.keys() & other.keys() if not key.endswith(STEP_COUNT)]
        pairs = ((one[key], other[key]) for key in keys if one[key] is not other[key])
        return bool(keys) and all(have_same_values(a, b) and have_same_values(b, a) for a, b in pairs)

    kept: list[Reading] = []
    for reading in readings:
        if not any(are_equal(reading.state, other.state) for other in kept):
            kept.append(reading)
    return kept


def _left_out(entries: list[Entry], fitting: list[Reading], used: Reading, layout: Layout) -> list[str]:
    """A warning if the checkpoint has weights that no reading used. An optimizer's state has other names."""
    names = set(map(_last_name, layout.parameters))
    read = {id(entry.value) for reading in fitting for entry in reading.entries.values()}
    unused = [entry.name for entry in entries if entry.key[-1] in names and id(entry.value) not in read]
    return [f"The weights are from {used.label} in the checkpoint. It also has {some_of(unused)}."] if unused else []


def _explained(entries: list[Entry], renamed: list[Reading], layout: Layout, refusal: DoesNotFit | None) -> UsageError:
    """Why the nearest reading does not fit, and the keys of both sides."""
    saved = {entry.name: entry.value for entry in entries if is_tensor(entry.value)}
    nearest = max(renamed, key=lambda reading: len(reading.entries.keys() & layout.keys.keys()), default=None)
    try:
        if all(dtype.is_floating_point for key, dtype in layout.dtypes.items() if key in layout.parameters):
            check_not_quantized(saved)
    except DoesNotFit as error:
        return error
    cause = (nearest and _refusal(layout.check, nearest)) or refusal
    cause = cause or DoesNotFit(f"all {len(layout.keys)} keys are missing")
    return UsageError(f"{cause} The file has {some_of(saved)}. The model has {some_of(layout.keys)}.")
