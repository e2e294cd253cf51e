"""`profile`, which runs the passes."""

import math
from collections.abc import Callable
from importlib import import_module
from statistics import fmean
from traceback import walk_tb

import torch
from torch import nn

from benchsuite import lockstep
from benchsuite.errors import one_line
from benchsuite.machine.cgroup import usable_cores
from benchsuite.profiler.capture.abilities import has_bf16, is_channels_last
from benchsuite.profiler.capture.torch_private import kineto, table
from benchsuite.profiler.capture.tree import Tree, check_model
from benchsuite.profiler.finished import Profile
from benchsuite.profiler.passes import PASSES, Pass, chosen_passes, compiled
from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.step_table import layers_of
from benchsuite.results.profile import ProfileRecord

# Steps whose standard deviation is over this share of their mean probably do different work.
UNEVEN_STEPS = 0.5
MAX_TRIES = 3


def profile(
    model: nn.Module,
    step: Callable[[], object],
    steps: int = 5,
    *,
    operators: bool = False,
    stacks: bool = False,
    flow: bool = False,
    call_graph: bool = False,
    device: torch.device | str | None = None,
    **passes: bool,
) -> Profile:
    """Time, FLOPs and memory for each module of `model`.

    `step` does one step of work with the model. It is called `2 * steps + 4` times, because no two passes share a step.
    Each optional pass calls it again. `operators` adds each layer's operators and a trace. `stacks` adds the Python
    lines that called them. `flow` adds which layer reads the output of which. `call_graph` adds cProfile's times.
    `device` is where the work runs, if the model's parameters are somewhere else.

    If a pass fails, the profile lacks only that pass's values, and has a note with the cause.
    """
    if unknown := passes.keys() - {each.name for each in PASSES if each.optional}:
        raise TypeError(f"profile() got an unexpected keyword argument {min(unknown)!r}")
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"step must be a function that runs the model, such as lambda: model(x); got {type(step)}")
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    if kineto.tracer_is_busy():
        raise RuntimeError("torch.profiler is running, and only one can run: call benchsuite.profile outside it")
    check_model(model)
    passes |= {"operators": operators, "stacks": stacks, "flow": flow, "call_graph": call_graph}
    return profile_usual_steps(model, step, steps, None if device is None else torch.device(device), passes, math.inf)


def profile_usual_steps(
    model: nn.Module,
    step: Callable[[], object],
    steps: int,
    device: torch.device | None,
    passes: dict[str, bool],
    slow_ms: float,
    batch: object = None,
) -> Profile:
    """The time pass leaves out the steps that take longer than `slow_ms`."""
    # A warm-up without hooks, for compilation and other one-time work. It may build parts of the model.
    runs_inductor, notes = compiled.warm_up(step)
    tree = Tree(model, grows=True)
    if runs_inductor:
        compiled.show_compiled_layers(tree, step)
    made = run_passes(Context(tree, step, device or tree.device(), steps, slow_step_ms=slow_ms, batch=batch), passes)
    made._record.notes += notes
    return made


def run_passes(context: Context, passes: dict[str, bool]) -> Profile:
    traced_before = context.device.type == "cuda" and kineto.has_traced_cuda()
    with context.until_end:
        for each in chosen_passes([name for name, is_wanted in passes.items() if is_wanted]):
            _run_on_usual_step(each, context)
    told = " ".join(context.warnings)
    context.warnings += [loss for loss in table.losses() if loss not in told]
    record = context.record = context.record or _without_times(context)
    context.fields.update(threads=torch.get_num_threads(), cores=usable_cores(), notes=context.warnings.copy())
    context.fields.update(channels_last=is_channels_last(context.tree.modules[0]), has_bf16=has_bf16(context.device))
    context.update_record()
    if record.step_sd_ms and record.step_sd_ms > UNEVEN_STEPS * record.step_ms:
        record.notes.append("The steps differ widely. FLOPs and memory come from one step, which may not be typical.")
    if traced_before:
        record.notes.append("This process has been traced before, which can make the clean steps slower.")
    made = Profile(record, context.timeline)
    made._warnings, made._step_times_ms = context.warnings, context.clean_ms
    return made


def _run_on_usual_step(each: Pass, context: Context) -> None:
    if context.why_no_trace and (each.traces or (each.name == "timing" and context.device.type == "cuda")):
        context.warnings.append(f"The profile has no {each.gives}. {context.why_no_trace}")
        return
    for _ in range(MAX_TRIES):
        unusual_steps = context.unusual_steps
        _run(each, context)
        if not each.one_step or context.unusual_steps == unusual_steps:
            return
    context.warnings.append(f"The {each.name} pass saw only steps that differ from the usual one.")


def _run(each: Pass, context: Context) -> None:
    """Run one pass. An error of the user's step is raised. Any other error becomes a warning."""
    failure = None
    try:
        import_module(f"benchsuite.profiler.passes.{each.name}").run(context)
    except Exception as error:
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_tb(error.__traceback__))
        outside_torch = [name for name in modules if name.partition(".")[0] not in ("torch", "importlib", "contextlib")]
        if not outside_torch[-1].startswith("benchsuite.profiler."):
            raise
        failure = one_line(error)
    else:
        context.update_record()
    if not lockstep.on_all(failure is None):
        context.step()  # An error inside torch may still be the step's fault. If so, this raises it.
    if failure:
        context.warnings.append(f"The profile has no {each.gives}, because the {each.name} pass failed: {failure}")


def _without_times(context: Context) -> ProfileRecord:
    """The record to use if the time pass failed. It has only the layers' names and parameters."""
    context.time_clean_steps(context.steps)
    layers = layers_of(context.tree.columns())
    return ProfileRecord(
        device=str(context.device), steps=context.steps, step_ms=fmean(context.clean_ms), layers=layers
    )
