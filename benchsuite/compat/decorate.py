"""François Fleuret's profiler for Torch7: `from benchsuite.compat import decorate as profiler`."""

import builtins
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn

from benchsuite.errors import UsageError
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.timing import TimePass
from benchsuite.profiler.render.text import heat, painted, wants_color
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.units import printable

__all__ = ["color", "decorate", "print", "undecorate"]

# Whether a terminal gets the costly lines in colour.
color = True


class _Decoration:
    def __init__(self, model: nn.Module) -> None:
        self.tree = Tree(model)
        self._timing = TimePass(self.tree, self.tree.device(), keep_steps=True)
        self._timing.tracker.backward.ends_round = True
        self.attachments = ExitStack()
        self.attachments.enter_context(self._timing.attached())
        self._timing.begin()

    def record(self) -> ProfileRecord:
        """Each call ends a step."""
        self._timing.end()
        record = self._timing.record()
        self._timing.begin()
        return record


_decorations: dict[int, _Decoration] = {}


def decorate(model: nn.Module) -> None:
    """Start to add up the time of the model and of all below it. A second call starts again from nothing."""
    undecorate(model)
    _decorations[id(model)] = _Decoration(model)


def undecorate(model: nn.Module) -> None:
    """Stop, forget the times, and let go of the model."""
    if decoration := _decorations.pop(id(model), None):
        decoration.attachments.close()


def _lines(model: nn.Module, decoration: _Decoration, n_samples: int | None) -> Iterator[tuple[str, float]]:
    """Each with its share."""
    record, layer_of = decoration.record(), decoration.tree.layer_of
    if record.outside_ms is None:
        raise UsageError(" ".join(record.notes))
    ways = ["forward"] if record.layers[0].backward_ms is None else ["backward", "forward"]
    places_under = defaultdict(list)
    for scope in record.samples.places if record.samples else ():
        for layer in scope.chain if scope.ns else ():
            places_under[layer].append(scope)

    def seconds(route: list[int]) -> dict[str, float]:
        """Of the last layer, when reached through the others. A shared module's other calls are not among them."""
        scopes = [scope for scope in places_under[route[-1]] if set(route) <= set(scope.chain)]
        return {
            way: sum(sum(p.ns or ()) for p in scopes if (p.phase == "forward") == (way == "forward")) / 1e9
            for way in ways
        }

    whole_s = sum(seconds([layer_of[id(model)]]).values())
    if not whole_s:
        raise UsageError("No time was measured since decorate(). Call the model as model(...), in the same thread.")

    def line(label: str, spent_s: float) -> tuple[str, float]:
        each = f" ({1e6 * spent_s / n_samples:.1f}mus/sample)" if n_samples else ""
        return f"{label} {spent_s:.2f}s [{spent_s / whole_s:.2%}]{each}", spent_s / whole_s

    def below(module: nn.Module, ancestors: list[int]) -> Iterator[tuple[str, float]]:
        kind, depth, layer = type(module), len(ancestors), layer_of.get(id(module))
        name = "  " * depth + "* " * bool(depth) + "nn." * kind.__module__.startswith("torch.nn.") + kind.__name__
        if layer is None or layer in ancestors or record.layers[layer].calls is None:
            yield f"{name} (not measured)", 0.0
            return
        times = seconds([*ancestors, layer])
        yield line(name, sum(times.values()))
        yield from (line(f"{'  ' * (depth + 1)}:{way}", spent_s) for way, spent_s in times.items())
        for child in module.children():
            yield from below(child, [*ancestors, layer])

    yield from below(model, [])


def print(model: nn.Module, n_samples: int | None = None) -> None:
    """Print the times so far of a decorated model, or of any module in one."""
    ancestors = [decoration for decoration in _decorations.values() if id(model) in decoration.tree.layer_of]
    if not ancestors:
        raise UsageError("This model is not decorated. Call decorate(model) before it runs.")
    if n_samples is not None and n_samples <= 0:
        raise UsageError(f"n_samples must be above 0, not {n_samples}.")
    in_color = color and wants_color(sys.stdout)
    for text, share in _lines(model, _decorations.get(id(model), ancestors[0]), n_samples):
        builtins.print(painted(printable(text), heat(share) if in_color else None))
