"""François Fleuret's profiler for Torch7: `from benchsuite.compat import decorate as profiler`."""

import builtins
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn

from benchsuite.errors import UsageError
from benchsuite.profiler.query.text import heat, painted, wants_color
from benchsuite.profiler.timing import TimePass
from benchsuite.profiler.tree import Tree
from benchsuite.results.units import printable

__all__ = ["color", "decorate", "print", "undecorate"]

# Whether a terminal gets the costly lines in colour.
color = True


class _Decoration:
    def __init__(self, model: nn.Module) -> None:
        self.tree = Tree(model)
        self._timing = TimePass(self.tree, self.tree.device())
        self._timing.tracker.open_ended = True
        self.attachments = ExitStack()
        self.attachments.enter_context(self._timing.tracker.attached())
        self.attachments.callback(self._timing.abandon)
        self._timing.begin()

    def seconds(self) -> list[dict[str, float]]:
        """Each layer's time so far, in each direction that was measured."""
        self._timing.end()
        record = self._timing.record({})
        self._timing.begin()
        times = ({"backward": layer.backward_ms, "forward": layer.forward_ms} for layer in record.layers)
        return [{way: ms * record.steps / 1000 for way, ms in each.items() if ms is not None} for each in times]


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
    seconds, tree = decoration.seconds(), decoration.tree
    whole_s = sum(seconds[tree.layer_of[id(model)]].values())
    if not whole_s:
        raise UsageError("No time was measured since decorate(). Call the model as model(...), in the same thread.")

    def line(label: str, spent_s: float) -> tuple[str, float]:
        each = f" ({1e6 * spent_s / n_samples:.1f}mus/sample)" if n_samples else ""
        return f"{label} {spent_s:.2f}s [{spent_s / whole_s:.2%}]{each}", spent_s / whole_s

    seen: Counter[int] = Counter()

    def below(module: nn.Module, depth: int) -> Iterator[tuple[str, float]]:
        kind = type(module)
        name = "  " * depth + "* " * bool(depth) + "nn." * kind.__module__.startswith("torch.nn.") + kind.__name__
        times = seconds[tree.layer_of[id(module)]] if id(module) in tree.layer_of else {}
        seen[id(module)] += 1
        if seen[id(module)] > 1 or not times:
            yield f"{name} ({'shared: see above' if times else 'not measured'})", 0.0
            return
        yield line(name, sum(times.values()))
        yield from (line(f"{'  ' * (depth + 1)}:{way}", spent_s) for way, spent_s in times.items())
        for child in module.children():
            yield from below(child, depth + 1)

    yield from below(model, 0)


def print(model: nn.Module, n_samples: int | None = None) -> None:
    """Print the times so far of a decorated model, or of any module in one."""
    holders = [decoration for decoration in _decorations.values() if id(model) in decoration.tree.layer_of]
    if not holders:
        raise UsageError("This model is not decorated. Call decorate(model) before it runs.")
    if n_samples is not None and n_samples <= 0:
        raise UsageError(f"n_samples must be above 0, not {n_samples}.")
    in_color = color and wants_color(sys.stdout)
    for text, share in _lines(model, _decorations.get(id(model), holders[0]), n_samples):
        builtins.print(painted(printable(text), heat(share) if in_color else None))
