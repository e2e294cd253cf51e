"""Decides whether a faster run still computes the same as the unchanged one.

How much rounding can change a value depends on the model. So the unchanged run is also recorded with each weight
changed in its last bits. A candidate may differ by a few times as much as that run does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import dist, hypot, inf, isfinite
from statistics import median
from typing import NamedTuple

from benchsuite.results.spec import RunSpec, significant_bits
from benchsuite.results.tuning import TIME_IS_UP
from benchsuite.runner.messages import Recording, RunError
from benchsuite.tuning.trials import Combination, Trials, cause_of

TOLERANCE_FACTOR = 5
# A value that would need a larger tolerance says nothing.
MAX_TOLERANCE = 0.5
# Two runs whose first weights or inputs differ by more did not get them from the same seed.
SAME_START = 0.1
# A gradient that is this much smaller than the typical one is only rounding, as that of a bias before a batch norm.
SMALL_GRADIENT = 0.01
# By kind: the least tolerance is 2 ** (-bits / this). Rounding flips some ReLUs, and Adam magnifies small gradients.
_ROOTS = {"outputs": 2, "losses": 2, "gradients": 4, "updates": 6}
NOT_REPEATABLE = "it cannot be checked, because two unchanged runs with the same seeds differ, or show no outputs"


class Error(NamedTuple):
    kind: str
    name: str
    size: float


@dataclass(frozen=True)
class Verdict:
    """`failure` says what differs. Otherwise `checked` says what was compared."""

    failure: str | None = None
    checked: str | None = None


def _relative(values: Sequence[float], reference: Sequence[float], least_norm: float = 0.0) -> float:
    if len(values) != len(reference) or not isfinite(distance := dist(values, reference)):
        return inf
    return distance and distance / max(hypot(*reference), least_norm, 1e-30)


def _of_tensors(tensors: list[list[float]], reference: list[list[float]]) -> Iterator[float]:
    """Each sketch starts with its tensor's size."""
    for at, expected in enumerate(reference):
        fits = at < len(tensors) and tensors[at][0] == expected[0]
        yield _relative(tensors[at][1:], expected[1:]) if fits else inf


def errors(seen: Recording, reference: Recording, same_within: float) -> Iterator[Error]:
    """The calls count until their inputs differ, as they do once a model has sampled another token."""
    for number, (inputs, outputs) in enumerate(reference.calls, 1):
        own_inputs, own_outputs = seen.calls[number - 1] if number <= len(seen.calls) else (inputs, [])
        if number > 1 and max(_of_tensors(own_inputs, inputs), default=0) > same_within:
            break
        for at, size in enumerate(_of_tensors(own_outputs, outputs)):
            yield Error("outputs", f"output {at} of call {number}", size)
    least_norm = SMALL_GRADIENT * median([hypot(*values) for _, values in reference.gradients] or [0])
    is_complete = len(seen.gradients) == len(reference.gradients)
    for at, (name, values) in enumerate(reference.gradients):
        size = _relative(seen.gradients[at][1], values, least_norm) if is_complete else inf
        yield Error("gradients", f"the gradient of {name}, parameter {at + 1}", size)
    if reference.losses:
        yield Error(
            "losses", f"the loss of the first {len(reference.losses)} steps", _relative(seen.losses, reference.losses)
        )
    if any(reference.update):
        yield Error("updates", "the change of the weights", _relative(seen.update, reference.update))


def _start_alike(one: Recording, other: Recording) -> bool:
    """Otherwise their losses can still be close by chance, which would check nothing."""
    sizes = [_relative(*pair) for pair in zip(one.weights, other.weights, strict=False)]
    if one.calls and other.calls:
        sizes += _of_tensors(one.calls[0][0], other.calls[0][0])
    return max(filter(isfinite, sizes), default=0) <= SAME_START


def judge(seen: Recording, reference: Recording, nudged: Recording, bits: int) -> Verdict:
    if not _start_alike(nudged, reference):
        return Verdict(failure=NOT_REPEATABLE)
    same_within = 2 ** (-bits / 2)
    for number, (own, batch, again) in enumerate(zip(seen.batches, reference.batches, nudged.batches, strict=False), 1):
        if _relative(again, batch) == 0 and _relative(own, batch) > 1e-6:
            return Verdict(failure=f"its batch {number} has other data")
    noise, judged = {each.name: each.size for each in errors(nudged, reference, same_within)}, dict[str, None]()
    for kind, name, size in errors(seen, reference, same_within):
        tolerance = max(2 ** (-bits / _ROOTS[kind]), TOLERANCE_FACTOR * noise.get(name, inf))
        if size > tolerance and (tolerance <= MAX_TOLERANCE or size == inf):
            how = (
                "is missing or not finite"
                if size == inf
                else f"is off by {size:.2g}, and rounding explains {tolerance:.2g}"
            )
            return Verdict(failure=f"it computes something else: {name} {how}")
        if tolerance <= MAX_TOLERANCE:
            judged[kind] = None
    if not judged.keys() & {"outputs", "losses"}:
        return Verdict(failure=NOT_REPEATABLE)
    words = {"losses": f"the losses of {len(reference.losses)} steps", "updates": "the change of the weights"}
    return Verdict(checked=", ".join(words.get(kind, kind) for kind in judged))


class Checker:
    def __init__(self, trials: Trials, steps: int, unchanged: RunSpec) -> None:
        self._trials, self._steps, self._device_type = trials, steps, unchanged.device_type
        self._bits = significant_bits(unchanged.precision or "torch_default", self._device_type)
        self.reference: Recording | None = None
        self._nudged: dict[int, Recording] = {}
        self._verdicts: dict[str, Verdict] = {}

    def check(self, combination: Combination, deadline: float) -> Verdict:
        if not (inexact := tuple(each for each in combination if not each.is_exact)):
            return Verdict()
        if (key := repr(sorted(each.name for each in inexact))) not in self._verdicts:
            try:
                self._verdicts[key] = self._verdict(inexact, deadline)
            except RunError as error:
                cause = cause_of(error)
                return Verdict(failure=cause if cause == TIME_IS_UP else f"it cannot be checked, because {cause}")
        return self._verdicts[key]

    def _verdict(self, combination: Combination, deadline: float) -> Verdict:
        def record(changes: Combination, nudge: float = 0.0) -> Recording:
            is_random = bool(self.reference and self.reference.model_is_random)
            return self._trials.record(changes, self._steps, nudge, is_random, deadline)

        if self.reference is None:
            self.reference = record(())
            if self.reference.model_is_random:
                self.reference = record(())
        lowered = [each.settings["precision"] for each in combination if each.lowers_precision]
        bits = min([self._bits, *(significant_bits(each, self._device_type) for each in lowered)])
        if bits not in self._nudged:  # Two units of the last place, because a smaller change is rounded away.
            self._nudged[bits] = record((), 2.0 ** (2 - bits) if bits == self._bits else 2.0**-bits)
        return judge(record(combination), self.reference, self._nudged[bits], bits)
