"""Finds the one reading of a checkpoint that fits a model, and builds the model from it."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchsuite.errors import UsageError, one_line
from benchsuite.zoo.loading.checkpoints import StateDict
from benchsuite.zoo.loading.checkpoints.fit import (
    STEP_COUNT,
    DoesNotFit,
    Layout,
    check_not_quantized,
    have_same_values,
    is_fp8,
    quantized,
)
from benchsuite.zoo.loading.checkpoints.formats import is_tensor, read_checkpoint, some_of
from benchsuite.zoo.loading.checkpoints.readings import (
    MAX_DEPTH,
    Entry,
    Key,
    Reading,
    entries_of,
    plain_readings,
    renamed_readings,
)
from benchsuite.zoo.loading.sources import split_place

# Only the model can say if it converts a reading's keys, and each try builds it.
MAX_TRIES = 12
# Where training scripts put a model's weights. If several sets of weights fit, the first of these is used.
USUAL_KEYS = ("state_dict", "model_state_dict", "model")
BuildFrom = Callable[[StateDict], nn.Module]


def build_with(
    weights: Path, build: Callable[[], nn.Module], build_from: BuildFrom, warnings: list[str], *, converts: bool
) -> nn.Module:
    """Build the model from a checkpoint. `build` shows its keys. `converts` is for a model's own `build_from`."""
    path, place = split_place(weights)
    saved = read_checkpoint(path)
    refusal = None
    if place is None and _is_state_dict(saved):  # The usual case needs no search, and builds the model only once.
        try:
            return build_from(dict(saved))
        except DoesNotFit as error:
            refusal = DoesNotFit(error.cause)
        except (KeyError, RuntimeError) as error:  # From the model's own call of load_state_dict.
            if not converts or isinstance(error, NotImplementedError):
                raise
            refusal = DoesNotFit(one_line(error))
    layout = Layout(build())
    entries = _entries(saved, layout, path, place)
    renamed = list(renamed_readings(entries, layout))
    fitting = [reading for reading in renamed if not _refusal(layout.check, reading)]
    fitting += _converted([*plain_readings(entries), *renamed], fitting, layout, build_from)
    different = _different([reading for reading in fitting if reading.name == place] or fitting)
    if not different:
        raise _explained(entries, renamed, layout, refusal)
    used = different[0]
    if len(different) > 1:
        usual = _at_usual_place(fitting) if place is None else None
        if usual is None:
            raise UsageError(f"--weights: {_choices(path, different)}")
        used = next(reading for reading in different if _are_equal(reading, usual))
    try:
        module = build_from(used.state)
    except DoesNotFit as error:
        raise _explained(entries, renamed, layout, DoesNotFit(error.cause)) from None
    warnings += _left_out(entries, fitting, used, layout) if len(different) == 1 else [_choices(path, different, used)]
    return module


def _choices(path: Path, readings: list[Reading], used: Reading | None = None) -> str:
    example = next(reading for reading in reversed(readings) if reading is not used)
    return (
        f"{path.name} has {len(readings)} different sets of weights that fit this model:"
        f" {some_of([reading.label for reading in readings])}.{f' This run used {used.label}.' if used else ''}"
        f" Choose one as in --weights {path.name}:{example.name}"
    )


def _is_state_dict(saved: Any) -> bool:
    """Whether it holds only named tensors. fp8 does not count, because the search must look for its scales."""
    if not isinstance(saved, dict) or not saved:
        return False
    return all(isinstance(key, str) and isinstance(value, Tensor) and not is_fp8(value) for key, value in saved.items())


def _is_usual(place: Key) -> bool:
    return all(name in USUAL_KEYS for name in place)


def _at_usual_place(readings: list[Reading]) -> Reading | None:
    """Find the reading whose tensors are directly under one of USUAL_KEYS."""
    usual = [
        reading
        for reading in readings
        if reading.place
        and _is_usual(reading.place)
        and all(entry.holder == reading.place for entry in reading.entries.values())
    ]
    return min(usual, key=lambda reading: USUAL_KEYS.index(reading.place[0]), default=None)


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
        # Elsewhere, tensors with other names are most likely an optimizer's state.
        weights = [one.value for one in reading.entries.values() if one.key[-1] in names or _is_usual(one.holder)]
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


def _are_equal(first: Reading, second: Reading) -> bool:
    one, other = first.state, second.state
    keys = [key for key in one.keys() & other.keys() if not key.endswith(STEP_COUNT)]
    pairs = ((one[key], other[key]) for key in keys if one[key] is not other[key])
    return bool(keys) and all(have_same_values(a, b) and have_same_values(b, a) for a, b in pairs)


def _different(readings: list[Reading]) -> list[Reading]:
    """Leave out each reading that has the values of an earlier one."""
    kept: list[Reading] = []
    for reading in readings:
        if not any(_are_equal(reading, other) for other in kept):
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
