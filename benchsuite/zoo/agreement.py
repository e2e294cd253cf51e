"""How well a mode's predictions agree with eager PyTorch's, and the first layer at which they part."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchsuite.pytree import leaves, map_leaves
from benchsuite.zoo.backends.exporting import Runtime
from benchsuite.zoo.model import Model

# Further batches are drawn until there are this many predictions.
LEAST_PREDICTIONS = 64
# Of each layer's output, about this many values are compared.
KEPT_VALUES = 4096


class Batch(NamedTuple):
    inputs: Any
    # The reference's first output.
    output: Tensor


class Sampled(NamedTuple):
    shape: tuple[int, ...]
    values: Tensor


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


def reference_batches(model: Model) -> tuple[list[Batch], bool]:
    """The run's own batch, and perhaps more. Also returns whether their outputs are scores of classes."""
    if model.test != "eval" or (output := _first_output(model, model.example_inputs)) is None:
        return [], False
    batches, options = [Batch(model.example_inputs, output)], model.options
    if not (output.dim() > 1 and _has_classes(model, output)):
        return batches, False
    for number in range(1, ceil(LEAST_PREDICTIONS / output[..., 0].numel())):
        model.options = replace(options, seed=options.seed + number)
        torch.manual_seed(model.options.seed + 1)
        inputs = model.make_batch()[0]
        tensors = zip(leaves(inputs, Tensor), leaves(batches[-1].inputs, Tensor), strict=True)
        if all(torch.equal(new, old.cpu()) for new, old in tensors) or (output := _first_output(model, inputs)) is None:
            break  # Its data does not depend on the seed.
        batches.append(Batch(inputs, output))
    model.options = options
    return batches, True


def agreement(model: Model, batches: list[Batch], *, has_classes: bool) -> dict[str, Any]:
    """Fields of `Accuracy`."""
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


def layer_outputs(model: Model, step: Callable[[], object]) -> dict[str, Sampled]:
    """Of each layer's first call, in the order in which the calls end."""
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


def first_departure(seen: dict[str, Sampled], expected: dict[str, Sampled], tolerance: float) -> str | None:
    """If no layer is beyond `tolerance`, the first that has half of the largest error."""
    errors = {}
    for path, reference in expected.items():
        if path in seen and seen[path].shape == reference.shape and (finite := reference.values.isfinite()).any():
            distance = (seen[path].values.to(finite.device) - reference.values)[finite].norm()
            errors[path] = float((distance / reference.values[finite].norm().clamp(min=1e-30)).nan_to_num(torch.inf))
    limit = min(tolerance, max(max(errors.values(), default=0) / 2, tolerance / 4))
    return next((path for path, error in errors.items() if error > limit), None)
