"""Checks a mode's outputs and gradients against an eager reference of higher precision.

The size of a rounding error depends on the model as much as on the precision. So the reference runs twice: once
exactly, and once with the mode's rounding simulated. The mode's error may be a few times the simulated error.
In eval, the predictions are compared too. A failed check names the first layer whose output differs.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from math import ceil, inf, isfinite
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchsuite.pytree import leaves, map_leaves
from benchsuite.results.modes import Accuracy, Deviation
from benchsuite.results.spec import EXPORTERS, Options, Test, significant_bits
from benchsuite.zoo import precision
from benchsuite.zoo.backends.exporting import Runtime
from benchsuite.zoo.model import Model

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
# The bits of the significand, including the implicit leading bit.
BITS = {torch.float64: 53, torch.float32: 24}
_AS_INTEGERS = {torch.float64: torch.int64, torch.float32: torch.int32}
# Further batches are drawn until there are this many predictions.
MIN_PREDICTIONS = 64
# Of each layer's output, about this many values are compared.
KEPT_VALUES = 4096


class Batch(NamedTuple):
    inputs: Any
    # The reference's first output.
    output: Tensor


class Sampled(NamedTuple):
    shape: tuple[int, ...]
    values: Tensor


def check(model_class: type[Model], test: Test, device: str, batch_size: int, options: Options) -> Accuracy:
    bits = significant_bits(options.precision, torch.device(device).type)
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
        batches, has_classes = _reference_batches(reference)
        of_layers = _layer_outputs(reference, partial(_observe, reference))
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
        found = replace(found, **_agreement(candidate, batches, has_classes=has_classes))
        return replace(found, first_layer=_first_layer(candidate, of_layers, found)) if found.failed else found


def _first_layer(candidate: Model, expected: dict[str, Sampled], found: Accuracy) -> str | None:
    """If only gradients are wrong, the layer of the worst."""
    outputs = [each for each in found.worst if not each.tensor.startswith(GRADIENT)]
    if not any(each.error is None or each.error > each.tolerance for each in outputs):
        return found.worst[0].tensor.removeprefix(GRADIENT).rpartition(".")[0]
    try:
        seen = _layer_outputs(candidate, partial(_observe, candidate))
    except Exception:  # The verdict stands without it.
        traceback.print_exc()
        return None
    return _first_departure(seen, expected, outputs[0].tolerance)


@contextmanager
def _without_dropout() -> Iterator[None]:
    """Turns dropout off, since each kernel drops different elements. Other random numbers match eager mode's."""
    from torch._inductor import config

    def identity(input: Tensor, *_: object, **__: object) -> Tensor:
        return input

    with patch.object(nn.functional, "dropout", identity), config.patch(fallback_random=True):
        yield


def switch_dropout_off(model: nn.Module) -> bool:
    """Set the rates that its modules hold to 0. Returns whether it had any."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, float)
        and value
        and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__))
    ]
    for module, name in rates:
        setattr(module, name, 0.0)
    return bool(rates)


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
    switch_dropout_off(model.module)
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


def round_in_place(tensor: Tensor, bits: int) -> None:
    """Rounds to `bits` significant bits. The exponent range does not change."""
    dropped = BITS.get(tensor.dtype, 0) - bits
    if dropped > 0:
        integers = tensor.view(_AS_INTEGERS[tensor.dtype])
        rounded = ((integers + (1 << dropped - 1)) >> dropped << dropped).view(tensor.dtype)
        tensor.copy_(rounded.where(rounded.isfinite() & tensor.isfinite(), tensor))


class UpcastMode(TorchDispatchMode):
    """Computes in `dtype`, even where a model creates tensors of lower precision.

    Random numbers are generated in `random_dtype`, because the same seed gives different numbers in another dtype. With
    `bits`, every tensor computed from `weights` is rounded to that many bits after each operator. Other tensors, such
    as positions and masks, stay exact.
    """

    def __init__(self, dtype: torch.dtype, random_dtype: torch.dtype, weights: list[Tensor], bits: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype, self._random_dtype, self._bits = dtype, random_dtype, bits
        self._derived = WeakSet(weight.untyped_storage() for weight in weights)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [tensor for tensor in leaves((args, kwargs), Tensor) if _is_dense(tensor)]
        if func._schema.name in ("aten::rand", "aten::randn", "aten::rand_like", "aten::randn_like"):
            asked = kwargs.get("dtype") or (operands[0].dtype if operands else None)
            if asked == self._dtype:
                return func(*args, **kwargs | {"dtype": self._random_dtype}).to(self._dtype)
        if not func._schema.is_mutable and any(operand.dtype == self._dtype for operand in operands):
            args, kwargs = map_leaves(self._upcast, (args, kwargs), Tensor)
        output = func(*args, **kwargs)
        if self._bits and not func.is_view and any(one.untyped_storage() in self._derived for one in operands):
            for tensor in filter(_is_dense, leaves(output, Tensor)):
                self._derived.add(tensor.untyped_storage())
                round_in_place(torch.view_as_real(tensor) if tensor.is_complex() else tensor, self._bits)
        return output

    def _upcast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def _is_dense(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided and not tensor.is_nested and (tensor.is_floating_point() or tensor.is_complex())
    )


def _first_output(model: Model, inputs: Any) -> Tensor | None:
    own, model.example_inputs = model.example_inputs, map_leaves(model._placed, inputs, Tensor)
    with torch.no_grad(), model._autocast():
        outputs = leaves(model.comparable(model._call()), Tensor)
    model.example_inputs = own
    return next((output.to("cpu", torch.float32, copy=True) for output in outputs if output.is_floating_point()), None)


def _has_classes(model: Model, output: Tensor) -> bool:
    """Whether the last dimension has a score for each class or token."""
    target = model.target
    is_labelled = isinstance(target, Tensor) and not target.is_floating_point() and target.shape == output.shape[:-1]
    return (is_labelled and model.unit != "sentences") or model.prompt_tokens is not None


def _reference_batches(model: Model) -> tuple[list[Batch], bool]:
    """The run's own batch, and perhaps more. Also returns whether their outputs are scores of classes."""
    if model.test != "eval" or (output := _first_output(model, model.example_inputs)) is None:
        return [], False
    batches, options = [Batch(model.example_inputs, output)], model.options
    if not (output.dim() > 1 and _has_classes(model, output)):
        return batches, False
    for number in range(1, ceil(MIN_PREDICTIONS / output[..., 0].numel())):
        model.options = replace(options, seed=options.seed + number)
        torch.manual_seed(model.options.seed + 1)
        inputs = model.make_batch()[0]
        tensors = zip(leaves(inputs, Tensor), leaves(batches[-1].inputs, Tensor), strict=True)
        if all(torch.equal(new, old.cpu()) for new, old in tensors) or (output := _first_output(model, inputs)) is None:
            break  # Its data does not depend on the seed.
        batches.append(Batch(inputs, output))
    model.options = options
    return batches, True


def _agreement(model: Model, batches: list[Batch], *, has_classes: bool) -> dict[str, Any]:
    """Measure how well the predictions agree with the reference's. Returns fields of `Accuracy`."""
    pairs = [(_first_output(model, inputs), expected) for inputs, expected in batches]
    alike = [(seen, expected) for seen, expected in pairs if seen is not None and seen.shape == expected.shape]
    if not alike or len(alike) < len(pairs):
        return {}
    finite = [(seen[expected.isfinite()].double(), expected[expected.isfinite()].double()) for seen, expected in alike]
    norms = (sum(float(pair[side].square().sum()) for pair in finite) ** 0.5 for side in (0, 1))
    cosine = torch.tensor(sum(float(seen @ expected) for seen, expected in finite)) / next(norms) / next(norms)
    found: dict[str, Any] = {"cosine": min(float(cosine), 1.0) if cosine.isfinite() else None}
    if has_classes:
        same = torch.cat([(seen.argmax(-1) == expected.argmax(-1)).flatten() for seen, expected in alike])
        found |= {"top1": int(same.sum()) / len(same), "predictions": len(same)}
    return found


def _sampled(tensor: Tensor) -> Sampled:
    # An odd step does not stay in one channel or one column.
    values = tensor.detach().flatten()[:: tensor.numel() // KEPT_VALUES | 1]
    return Sampled(tuple(tensor.shape), values.to(torch.float32, copy=True))


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, layer in module.named_modules():
        if not (isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod")):
            yield ".".join(name for name in path.split(".") if name != "_orig_mod"), layer


def _layer_outputs(model: Model, step: Callable[[], object]) -> dict[str, Sampled]:
    """Sample the output of each layer's first call, in the order in which the calls end."""
    if isinstance(model.module, Runtime):
        outputs = model.module.layer_outputs(model.example_inputs)
        return {path: _sampled(output) for path, output in outputs.items() if output.is_floating_point()}
    seen: dict[str, Sampled] = {}

    def keep(path: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        if (
            path not in seen
            and isinstance(first, Tensor)
            and first.is_floating_point()
            and first.layout == torch.strided
        ):
            seen[path] = _sampled(first)

    with ExitStack() as hooks:
        for path, layer in _layers(model.module):
            hooks.enter_context(layer.register_forward_hook(partial(keep, path)))
        if model.options.compile:
            torch.compiler.reset()  # Compiled code does not notice new hooks.
        step()
    return seen


def _first_departure(seen: dict[str, Sampled], expected: dict[str, Sampled], tolerance: float) -> str | None:
    """Find the first layer beyond `tolerance`, or else the first that has half of the largest error."""
    errors = {}
    for path, reference in expected.items():
        if path in seen and seen[path].shape == reference.shape and (finite := reference.values.isfinite()).any():
            distance = (seen[path].values.to(finite.device) - reference.values)[finite].norm()
            errors[path] = float((distance / reference.values[finite].norm().clamp(min=1e-30)).nan_to_num(torch.inf))
    limit = min(tolerance, max(max(errors.values(), default=0) / 2, tolerance / 4))
    return next((path for path, error in errors.items() if error > limit), None)
