"""Finds out whether a step's compiled code can be followed by layer, and where its graph breaks are."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType

from benchsuite.profiler.capture.torch_private import compiler, kernel_labels
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.results.profile import GraphBreak

COMPILED_AGAIN = "The model was compiled before it was profiled. It was compiled again, to find each kernel's layers."


def warm_up(step: Callable[[], object]) -> tuple[bool, list[str]]:
    """Run one step. Returns whether it may run inductor's code, and notes."""
    kernel_labels.label_from_now_on()
    graphs: list[compiler.Graph] = []

    @contextmanager
    def note(graph: compiler.Graph) -> Iterator[None]:
        graphs.append(graph)
        yield

    known = len(compiler.generated_modules())
    with compiler.followed(note, lambda _: None):
        step()
    if any(graph.is_backward is None for graph in graphs):
        compiler.forget_compiled_code()
        kernel_labels.label_from_now_on()
        step()
        return True, [COMPILED_AGAIN]
    return bool(graphs) or len(compiler.generated_modules()) > known, []


def show_compiled_layers(tree: Tree, step: Callable[[], object]) -> None:
    """Runs one more step, if inductor has compiled anything."""
    if compiler.generated_modules():
        tree.show_compiled()
        tracker = Tracker(tree, kernels=True)
        with tracker.attached():
            tracker.begin_step()
            step()
        tree.hide_compiled(set() if tracker.graphs.ran_unlabelled else tracker.graphs.layers)


def _codes_of(kind: type) -> Iterator[CodeType]:
    for base in kind.__mro__:
        if not base.__module__.startswith("torch.nn.modules.module"):
            functions = (inspect.unwrap(value) for value in vars(base).values() if inspect.isfunction(value))
            yield from (function.__code__ for function in functions if hasattr(function, "__code__"))


def graph_breaks(tree: Tree, calls: Sequence[float | None]) -> list[GraphBreak]:
    """A break belongs to the innermost running method of a module that is called outside any graph."""
    if not (tree.compiled or "compiled" in tree.opaque.values()):
        return []
    layers_at: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    by_class: dict[type, list[int]] = defaultdict(list)
    for layer, module in enumerate(tree.modules):
        if calls[layer] or layer in tree.hidden:
            by_class[type(module)].append(layer)
    for kind, layers in by_class.items():
        for line in {(code.co_filename, line) for code in _codes_of(kind) for _, _, line in code.co_lines()}:
            layers_at[line] += layers
    found: dict[str, GraphBreak] = {}
    for reason, stack in compiler.graph_breaks():
        if layers := next((layers_at[line] for line in reversed(stack) if line in layers_at), []):
            where = f"{stack[-1][0].rpartition('/')[2]}:{stack[-1][1]}"
            found.setdefault(
                where, GraphBreak(layers=layers, where=where, reason=reason.strip().partition("\n")[0][:200])
            )
    return list(found.values())
