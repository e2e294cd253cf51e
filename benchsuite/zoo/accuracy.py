"""Checks a mode's outputs and gradients against an eager reference of higher precision.

The size of a rounding error depends on the model as much as on the precision. So the reference runs twice: once
exactly, and once with the mode's rounding simulated. The mode's error may be a few times the simulated error.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from math import inf, isfinite
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.modes import Accuracy, Deviation
from benchsuite.results.spec import EXPORTERS, Options, Test
from benchsuite.zoo import agreement, precision
from benchsuite.zoo.model import Model
from benchsuite.zoo.rounding import BITS, UpcastMode, round_in_place

Observed = dict[str, Tensor]
TOLERANCE_FACTOR = 4
# Widens the tolerance of small tensors. A scalar then fails by chance 1 time in 100, instead of 1 time in 6.
SMALL_TENSOR_MARGIN = 15
# A tensor that would need a larger tolerance is only checked for being finite.
MAX_TOLERANCE = 0.5
# These errors are about cosine similarities of 0.99, 0.98 and 0.9.
QUANTIZED_TOLERANCES = {"int8-dynamic": 0.15, "int8-weight-only": 0.15, "fp8-dynamic": 0.2, "int4-weight-only": 0.45}
# Rounding makes several copies of a tensor, so a large weight is rounded in parts of about this many elements.
ROUNDED_AT_ONCE = 2**24
WORST_KEPT = 5
FIRST_LOSS_SCALE = 2.0**16
GRADIENT = "gradient of "


def check(model_class: type[Model], test: Test, device: str, batch_size: int, options: Options) -> Accuracy:
    bits = precision.significant_bits(options.precision, torch.device(device))
    dtype = torch.float64 if bits == BITS[torch.float32] else torch.float32
    if dtype == torch.float64 and device == "mps":
        raise NotImplementedError("The reference for fp32 is fp64, which mps does not support.")
    same_work = {name: getattr(options, name) for name in ("weights", "data", "seed", "seq_len", "new_tokens")}
    plain = Options(**same_work)
    with _without_dropout():
        precision.set_switches("fp32")
        reference = model_class(test, device, batch_size, plain)
        if reference.has_own_step:
            raise NotImplementedError(f"{reference.name} has its own step, so --accuracy cannot see its outputs.")
        if options.backend in EXPORTERS and type(reference).comparable is not Model.comparable:
            raise NotImplementedError(f"--accuracy cannot sort the outputs of an exported {reference.name}.")
        random_dtype = precision.CAST_DTYPES.get(options.precision, torch.float32)
        expected = _observe_upcast(reference, dtype, random_dtype, None)
        simulated = _errors(_observe_upcast(reference, dtype, random_dtype, bits), expected)
        batches, has_classes = agreement.reference_batches(reference)
        of_layers = agreement.layer_outputs(reference, partial(_observe, reference))
        precision.set_switches(options.precision)
        # A user's function may return the same module every time. Building the candidate would then cast it.
        starting = [tensor.data for tensor in _state(reference)]
        del reference
        candidate = model_class(test, device, batch_size, options)
        if not candidate.export:  # Its weights have another form.
            _start_from(candidate, starting)
        errors = _errors(_observe_scaled(candidate, starting), expected)
        # The simulated error of a small tensor can be low by chance.
        for name in simulated:
            simulated[name] *= 1 + SMALL_TENSOR_MARGIN / max(expected[name].numel(), 1) ** 2
        found = _apply_tolerances(errors, simulated, bits, dtype, QUANTIZED_TOLERANCES.get(options.quantize, 0.0))
        found = replace(found, **agreement.agreement(candidate, batches, has_classes=has_classes))
        return replace(found, first_layer=_first_layer(candidate, of_layers, found)) if found.failed else found


def _first_layer(candidate: Model, expected: dict[str, agreement.Sampled], found: Accuracy) -> str | None:
    """If only gradients are wrong, the layer of the worst."""
    outputs = [each for each in found.worst if not each.tensor.startswith(GRADIENT)]
    if not any(each.error is None or each.error > each.tolerance for each in outputs):
        return found.worst[0].tensor.removeprefix(GRADIENT).rpartition(".")[0]
    try:
        seen = agreement.layer_outputs(candidate, partial(_observe, candidate))
    except Exception:  # The verdict stands without it.
        traceback.print_exc()
        return None
    return agreement.first_departure(seen, expected, outputs[0].tolerance)


@contextmanager
def _without_dropout() -> Iterator[None]:
    """Turns dropout off, since each kernel drops different elements. Other random numbers match eager mode's."""
    from torch._inductor import config

    def identity(input: Tensor, *_: object, **__: object) -> Tensor:
        return input

    with patch.object(nn.functional, "dropout", identity), config.patch(fallback_random=True):
        yield


def _state(model: Model) -> list[Tensor]:
    """Every tensor that a step reads."""
    batch = leaves((model.example_inputs, model.target), Tensor)
    return list(chain(model.module.parameters(), model.module.buffers(), batch))


def _start_from(model: Model, state: list[Tensor]) -> None:
    """Copies `state` into the model. A user's function may make different weights and inputs on each call."""
    for mine, theirs in zip(_state(model), state, strict=True):
        if mine.layout == torch.strided and not torch.equal(mine, theirs.to(mine.dtype)):
            mine.data.copy_(theirs)


def _observe(model: Model, loss_scale: float = 1.0) -> Observed:
    """The outputs, loss and gradients of one step, without the optimizer."""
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


def _observe_upcast(model: Model, dtype: torch.dtype, random_dtype: torch.dtype, bits: int | None) -> Observed:
    """Runs `_observe` in `dtype`, and then restores the model."""

    def upcast(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        if bits and copy.layout == torch.strided:
            for part in torch.atleast_1d(copy).chunk(1 + copy.numel() // ROUNDED_AT_ONCE):
                round_in_place(part, bits)
        return copy

    originals = [(tensor, tensor.data) for tensor in chain(model.module.parameters(), model.module.buffers())]
    batch = model.example_inputs, model.target
    try:
        for tensor, original in originals:
            tensor.data = upcast(original)
        model.example_inputs, model.target = map_leaves(upcast, batch, Tensor)
        with UpcastMode(dtype, random_dtype, [weight.data for weight in model.module.parameters()], bits):
            return _observe(model)
    finally:
        model.example_inputs, model.target = batch
        for tensor, original in originals:
            tensor.data = original


def _observe_scaled(model: Model, starting: list[Tensor]) -> Observed:
    """Runs `_observe` with the largest loss scale that does not overflow, as training would."""
    scale = FIRST_LOSS_SCALE if model.loss_scale else 1.0
    while True:
        seen = _observe(model, scale)
        if scale <= 1 or all(tensor.isfinite().all() for name, tensor in seen.items() if name.startswith(GRADIENT)):
            return seen
        scale /= 2
        _start_from(model, starting)


def _errors(seen: Observed, expected: Observed) -> dict[str, float]:
    """The relative errors. A tensor that is missing, has the wrong shape or is wrongly non-finite gets infinity."""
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
        # A reference of zero has no relative error. 1.0 is above MAX_TOLERANCE, so the tensor is not judged.
        errors[name] = distance / norm if norm else 1.0
    return errors


def _apply_tolerances(
    errors: dict[str, float], simulated: dict[str, float], bits: int, dtype: torch.dtype, least: float = 0.0
) -> Accuracy:
    deviations = []
    for name, error in errors.items():
        # Rounding flips some ReLUs, so a gradient's error is about the square root of an output's error.
        floor = 2 ** (-bits / (4 if name.startswith(GRADIENT) else 2))
        tolerance = max(least, floor, TOLERANCE_FACTOR * simulated[name])
        if tolerance <= MAX_TOLERANCE or (error == inf and simulated[name] < inf):
            deviation = Deviation(
                tensor=name, error=error if isfinite(error) else None, tolerance=min(tolerance, MAX_TOLERANCE)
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
