"""François Fleuret's profiler for Torch7: `from benchsuite.compat import decorate as profiler`."""

import builtins
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn

from benchsuite.document.text import heat, painted, wants_color
from benchsuite.errors import UsageError
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.timing import TimePass
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.units import printable

__all__ = ["color", "decorate", "print", "undecorate"]

# Whether to colour the slowest lines on a terminal.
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
    """Start timing the model and its submodules. A second call resets the times."""
    undecorate(model)
    _decorations[id(model)] = _Decoration(model)


def undecorate(model: nn.Module) -> None:
    """Stop timing, discard the times, and drop the reference to the model."""
    if decoration := _decorations.pop(id(model), None):
        decoration.attachments.close()


def _lines(model: nn.Module, decoration: _Decoration, n_samples: int | None) -> Iterator[tuple[str, float]]:
    """Yield each line of the report, with its share of the total time."""
    record, layer_of = decoration.record(), decoration.tree.layer_of
    if record.outside_ms is None:
        raise UsageError(" ".join(record.notes))
    phases = ["forward"] if record.layers[0].backward_ms is None else ["backward", "forward"]
    scopes_under = defaultdict(list)
    for scope in record.samples.places if record.samples else ():
        for layer in scope.chain if scope.ns else ():
            scopes_under[layer].append(scope)

    def seconds(route: list[int]) -> dict[str, float]:
        """The time of the last layer in `route`. For a shared module, only calls through this route count."""
        scopes = [scope for scope in scopes_under[route[-1]] if set(route) <= set(scope.chain)]
        return {
            phase: sum(sum(s.ns or ()) for s in scopes if (s.phase == "forward") == (phase == "forward")) / 1e9
            for phase in phases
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
        yield from (line(f"{'  ' * (depth + 1)}:{phase}", spent_s) for phase, spent_s in times.items())
        for child in module.children():
            yield from below(child, [*ancestors, layer])

    yield from below(model, [])


def print(model: nn.Module, n_samples: int | None = None) -> None:
    """Print the times so far of a decorated model, or of any module in one."""
    containing = [decoration for decoration in _decorations.values() if id(model) in decoration.tree.layer_of]
    if not containing:
        raise UsageError("This model is not decorated. Call decorate(model) before it runs.")
    if n_samples is not None and n_samples <= 0:
        raise UsageError(f"n_samples must be above 0, not {n_samples}.")
    in_color = color and wants_color(sys.stdout)
    for text, share in _lines(model, _decorations.get(id(model), containing[0]), n_samples):
        builtins.print(painted(printable(text), heat(share) if in_color else None))
