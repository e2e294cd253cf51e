"""The operator pass: the operators and kernels under each layer, and a trace."""

from collections.abc import Callable

import torch

from benchsuite.profiler.capture.torch_private import compiler, kineto
from benchsuite.profiler.capture.tracer import trace_steps
from benchsuite.profiler.capture.tracker import Tracker
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.render.chrome import Timeline
from benchsuite.profiler.trace.operators import operators_by_owner, split_by_owner
from benchsuite.results.profile import Operator


def trace_operators(
    tree: Tree, step: Callable[[], object], device: torch.device, steps: int
) -> tuple[dict[int | str, list[Operator]], Timeline, str | None]:
    """Return the operators by owner, the timeline, and the reason if kernel times are missing."""
    tracker = Tracker(tree, kineto.leave_mark, kernels=True)
    tracker.modules.prepare_child_scopes()

    def tracked_step(wait: Callable[[], None]) -> None:
        tracker.begin_step()
        step()
        wait()
        tracker.end_step()

    with tracker.attached(), compiler.compiled_kernels_named():
        done, failure = trace_steps(tracked_step, device, steps)
    traces = [trace for trace, _ in done]
    names = [path or type(module).__name__ for path, module in zip(tree.paths, tree.modules, strict=True)]
    operators = operators_by_owner(traces, tracker.scopes, on_host=device.type == "cpu")
    return operators, Timeline(traces, tracker.scopes, names), failure


def run(context: Context) -> None:
    tree = context.tree
    by_owner, context.timeline, failure = trace_operators(tree, context.step, context.device, context.recorded_steps())
    context.columns["operators"], context.fields["outside_operators"] = split_by_owner(by_owner, len(tree))
    if failure:
        context.warnings.append(f"Operators have no kernel times. {failure}")
    if context.device.type == "cpu" and (tree.opaque or tree.compiled) and compiler.uses_cpp_wrapper():
        context.warnings.append("The operators leave out inductor's kernels in graphs compiled with cpp_wrapper.")
