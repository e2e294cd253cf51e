"""Checks a mode's outputs and gradients against an eager reference of higher precision.

How far rounding may move a tensor depends on the model as much as on the precision. So the reference runs twice, once
exactly and once with the mode's rounding simulated, and the mode may err by a few times what that did.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from math import inf, isfinite
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.modes import Accuracy, Deviation
from benchsuite.results.spec import Options, Test
from benchsuite.zoo import precision
from benchsuite.zoo.model import Model
from benchsuite.zoo.rounding import BITS, Widened, round_in_place

Observed = dict[str, Tensor]
SIMULATED_ERRORS = 4
# With it, one number's error exceeds its tolerance by chance once in a hundred times, and not once in six.
LUCK = 15
# A tensor that rounding alone may move this far can show nothing, except by not being finite.
MOST_TOLERANCE = 0.5
WORST_KEPT = 5
FIRST_LOSS_SCALE = 2.0**16
GRADIENT = "gradient of "


def check(model_class: type[Model], test: Test, device: str, batch_size: int, options: Options) -> Accuracy:
    bits = precision.significant_bits(options.precision, torch.device(device))
    dtype = torch.float64 if bits == BITS[torch.float32] else torch.float32
    if dtype == torch.float64 and device == "mps":
        raise NotImplementedError("The reference for fp32 is fp64, which mps lacks.")
    plain = replace(Options(), weights=options.weights, data=options.data, seed=options.seed)
    with _without_dropout():
        precision.set_switches("fp32")
        reference = model_class(test, device, batch_size, plain)
        drawn_in = precision.CAST_DTYPES.get(options.precision, torch.float32)
        expected = _observe_widened(reference, dtype, drawn_in, None)
        simulated = _errors(_observe_widened(reference, dtype, drawn_in, bits), expected)
        precision.set_switches(options.precision)
        # A user's function may return one module every time, which building the candidate would then cast.
        starting = [tensor.data for tensor in _state(reference)]
        del reference
        candidate = model_class(test, device, batch_size, options)
        _start_from(candidate, starting)
        errors = _errors(_observe_scaled(candidate, starting), expected)
    # The error of a few numbers can be small by luck, which that of many cannot.
    widened = {name: error * (1 + LUCK / max(expected[name].numel(), 1) ** 2) for name, error in simulated.items()}
    return _judged(errors, widened, bits, dtype)


@contextmanager
def _without_dropout() -> Iterator[None]:
    """No two kernels drop the same elements. Other random numbers are to be the same, compiled or not."""
    from torch._inductor import config

    def kept(input: Tensor, *_: object, **__: object) -> Tensor:
        return input

    with patch.object(nn.functional, "dropout", kept), config.patch(fallback_random=True):
        yield


def _state(model: Model) -> list[Tensor]:
    """All that a step reads."""
    batch = leaves((model.example_inputs, model.target), Tensor)
    return list(chain(model.module.parameters(), model.module.buffers(), batch))


def _start_from(model: Model, state: list[Tensor]) -> None:
    """A user's function need not make the same weights and inputs twice."""
    for mine, theirs in zip(_state(model), state, strict=True):
        if mine.layout == torch.strided and not torch.equal(mine, theirs.to(mine.dtype)):
            mine.data.copy_(theirs)


def _observe(model: Model, loss_scale: float = 1.0) -> Observed:
    """One step, short of the optimizer."""
    for module in model.module.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__)):
                setattr(module, name, 0.0)
    torch.manual_seed(model.options.seed)
    model.module.zero_grad()
    training = model.test == "train"
    with torch.set_grad_enabled(training), model._autocast():
        output = model._call()
        loss = model.loss(output, model.target) if training else None
    outputs = enumerate(leaves(output if training else model.comparable(output), Tensor))
    seen = {f"output {number}": tensor.detach().clone() for number, tensor in outputs if tensor.is_floating_point()}
    if loss is not None:
        (loss * loss_scale).backward()
        seen["loss"] = loss.detach()
        for name, parameter in model.module.named_parameters():
            if parameter.grad is not None:
                seen[GRADIENT + name.removeprefix("_orig_mod.")] = parameter.grad.to_dense().div_(loss_scale)
    model.module.zero_grad()
    return seen


def _observe_widened(model: Model, dtype: torch.dtype, drawn_in: torch.dtype, bits: int | None) -> Observed:
    """Leaves the model as it found it."""

    def widened(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        if bits and copy.layout == torch.strided:
            round_in_place(copy, bits)
        return copy

    originals = [(tensor, tensor.data) for tensor in chain(model.module.parameters(), model.module.buffers())]
    batch = model.example_inputs, model.target
    try:
        for tensor, original in originals:
            tensor.data = widened(original)
        model.example_inputs, model.target = map_leaves(widened, batch, Tensor)
        with Widened(dtype, drawn_in, [weight.data for weight in model.module.parameters()], bits):
            return _observe(model)
    finally:
        model.example_inputs, model.target = batch
        for tensor, original in originals:
            tensor.data = original


def _observe_scaled(model: Model, starting: list[Tensor]) -> Observed:
    """With the largest loss scale that does not overflow, which is the one that training settles on."""
    scale = FIRST_LOSS_SCALE if model.loss_scale else 1.0
    while True:
        seen = _observe(model, scale)
        if scale <= 1 or all(tensor.isfinite().all() for name, tensor in seen.items() if name.startswith(GRADIENT)):
            return seen
        scale /= 2
        _start_from(model, starting)


def _errors(seen: Observed, expected: Observed) -> dict[str, float]:
    """Infinite for a tensor that is missing, of another shape, or not finite where its reference is."""
    errors = {}
    for name, reference in expected.items():
        finite = reference.isfinite()
        if name not in seen or seen[name].shape != reference.shape or not (seen[name].isfinite() | ~finite).all():
            errors[name] = inf
            continue
        distance, norm = (
            float(values.where(finite, 0).norm(dtype=torch.float32 if values.is_mps else torch.float64))
            for values in (seen[name].to(reference.dtype) - reference, reference)
        )
        # Against a reference of zero there is no scale: such a tensor counts as wholly moved, and so goes unjudged.
        errors[name] = distance / norm if norm else 1.0
    return errors


def _judged(errors: dict[str, float], simulated: dict[str, float], bits: int, dtype: torch.dtype) -> Accuracy:
    deviations = []
    for name, error in errors.items():
        # Rounding flips some of a network's gates, and that moves a gradient by about the root of an output's error.
        floor = 2 ** (-bits / (4 if name.startswith(GRADIENT) else 2))
        tolerance = max(floor, SIMULATED_ERRORS * simulated[name])
        if tolerance <= MOST_TOLERANCE or (error == inf and simulated[name] < inf):
            deviation = Deviation(
                tensor=name, error=error if isfinite(error) else None, tolerance=min(tolerance, MOST_TOLERANCE)
            )
            deviations.append((error / deviation.tolerance, deviation))
    deviations.sort(key=lambda pair: -pair[0])
    failed = sum(excess > 1 for excess, _ in deviations)
    return Accuracy(
        passed=bool(deviations) and not failed,
        reference="fp64" if dtype == torch.float64 else "fp32",
        judged=len(deviations),
        unjudged=len(errors) - len(deviations),
        failed=failed,
        worst=[deviation for _, deviation in deviations[:WORST_KEPT]],
    )
