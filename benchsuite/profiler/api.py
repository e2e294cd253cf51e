"""The profiler's two entrances: `profile`, which runs every pass, and `Profiler`, which times the caller's loop."""

from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean, median
from typing import Any, Self

import torch
from torch import nn

from benchsuite.machine.cgroup import usable_cores
from benchsuite.profiler import torch_private
from benchsuite.profiler.calls import functions_of, under_cprofile
from benchsuite.profiler.counting import Counts, count
from benchsuite.profiler.devices import wall_ms
from benchsuite.profiler.flow import follow_data
from benchsuite.profiler.limits import limits_of
from benchsuite.profiler.passes import measure_memory, trace_operators
from benchsuite.profiler.roofline import add_roofline
from benchsuite.profiler.stacks import trace_stacks
from benchsuite.profiler.timing import TimePass
from benchsuite.profiler.tree import Tree
from benchsuite.profiler.view import Profile
from benchsuite.results.profile import ProfileRecord

# Steps whose standard deviation is over this share of their mean probably do different work.
UNEVEN_STEPS = 0.5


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
) -> Profile:
    """Time, FLOPs and memory for each module of `model`.

    `step` does one step of work with the model. It is called `2 * steps + 4` times, since no two passes share a step.
    Each further pass calls it again: `operators` adds each layer's operators and a trace; `stacks`, the Python lines
    that issued them; `flow`, which layers feed which; and `call_graph`, cProfile's figures. `device` is where the work
    runs, if that is not where the model's parameters are.
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"step must be a function that runs the model, such as lambda: model(x); got {type(step)}")
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    if torch_private.tracer_is_busy():
        raise RuntimeError("torch's own profiler is running, and only one can: call benchsuite.profile outside it")
    tree = Tree(model)
    where = tree.device() if device is None else torch.device(device)
    step()  # Whatever is compiled or set up on first use happens here, with nothing attached.

    # Counting comes first: it runs compiled code eagerly, and so finds the layers that the other passes cannot see.
    counts = count(tree, step)
    # After a process's first CUDA trace, CUPTI stays attached and makes every launch slower.
    on_cuda, traced_before = where.type == "cuda", torch_private.has_traced_cuda()
    clean_ms = [wall_ms(step, where) for _ in range(steps if on_cuda else 0)]
    memory = measure_memory(tree, step, where)
    timing = TimePass(tree, where, keep_steps=True)
    # Consecutive steps, so that work which comes every other step is neither always nor never seen. Without CUDA, clean
    # ones lie on both sides, which cancels a steady drift.
    clean_ms += [wall_ms(step, where) for _ in range(steps // 2 - len(clean_ms))]
    with timing.attached():
        profiled_ms = [timing.run(step) for _ in range(steps)]
    clean_ms += [wall_ms(step, where) for _ in range(steps - len(clean_ms))]

    record = timing.record(memory.columns | counts.columns(len(tree)))
    record.clean_step_ms = median(clean_ms)
    typical = median if on_cuda else fmean  # The first clean step may still record a CUDA graph.
    record.slowdown = typical(profiled_ms) / typical(clean_ms)
    record.peak_bytes, record.memory_curve, record.graph_pool_bytes = memory[1:]
    if memory.peak_bytes is None:
        record.notes.append(f"Layers have no memory: the allocator of {where} reported nothing to the trace.")
    record.uncounted = sorted(set().union(*counts.uncounted.values()))
    record.threads, record.cores = torch.get_num_threads(), usable_cores()
    _compare_with_limits(record, counts, where)
    failures: dict[str, str | None] = {}
    timeline = None
    if stacks:
        record.frames, record.sites, failures["Python lines"] = trace_stacks(tree, step, where, record.steps)
    if flow:
        record.flow = follow_data(tree, step)
    if call_graph:
        record.call_graph = functions_of(under_cprofile(step)[0])
    if operators:
        by_owner, timeline, failures["Operators"] = trace_operators(tree, step, where, record.steps)
        for index, layer in enumerate(record.layers):
            layer.operators = None if layer.calls is None else by_owner.get(index, [])
        record.outside_operators = {owner: rows for owner, rows in by_owner.items() if isinstance(owner, str)}
    record.notes += (f"{what} have no kernel times. {cause}" for what, cause in failures.items() if cause)

    made = Profile(record, timeline)
    made._warnings = record.notes.copy()
    if record.step_sd_ms and record.step_sd_ms > UNEVEN_STEPS * record.step_ms:
        record.notes.append("The steps differ widely. FLOPs and memory are of single steps, and may not be typical.")
    if on_cuda and traced_before:
        record.notes.append("This process has been traced before, which can make the clean steps slower.")
    return made


def _compare_with_limits(record: ProfileRecord, counts: Counts, device: torch.device) -> None:
    if record.outside_ms is None:
        return
    floating = [dtype for dtype, _ in counts.flops_by_dtype.most_common() if dtype.is_floating_point]
    dtype = floating[0] if floating and floating[0].itemsize > 1 else torch.float32
    try:
        record.limits = limits_of(device, dtype, tf32=dtype == torch.float32 and _is_mostly_tf32(counts, device))
    except torch.OutOfMemoryError:
        record.notes.append("The device had too little free memory to measure its limits.")
    else:
        record.overhead_ms = add_roofline(record, counts.places, counts.work_by_slot(), record.limits)


def _is_mostly_tf32(counts: Counts, device: torch.device) -> bool:
    """torch has one TF32 switch for cuDNN, which is on by default, and another for matrix products."""
    if device.type != "cuda" or not torch.cuda.is_tf32_supported():
        return False
    in_cudnn = 2 * counts.cudnn_flops > counts.flops_by_dtype.total()
    switch: Any = torch.backends.cudnn.conv if in_cudnn else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(switch.fp32_precision == "tf32")


class Profiler:
    """Times each module of `model` around the caller's own loop, in memory that does not grow with the steps."""

    def __init__(self, model: nn.Module, *, device: torch.device | str | None = None) -> None:
        self._model, self._device = model, device
        self._timing: TimePass | None = None
        self._attachments: ExitStack | None = None
        self._profile: Profile | None = None

    def __enter__(self) -> Self:
        if self._attachments is not None:
            raise RuntimeError("this Profiler is already running")
        tree = Tree(self._model)
        self._timing = TimePass(tree, tree.device() if self._device is None else torch.device(self._device))
        self._timing.tracker.open_ended = True
        self._profile = None
        with ExitStack() as attachments:
            attachments.enter_context(self._timing.attached())
            self._timing.begin()
            self._attachments = attachments.pop_all()
        return self

    def step(self) -> None:
        """End one step and begin the next. Without it, the whole block is one step."""
        if self._attachments is None or self._timing is None:
            raise RuntimeError("step() belongs inside the Profiler's with block")
        self._timing.tracker.open_ended = False
        self._timing.end()
        self._timing.begin()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        timing, attachments, self._attachments = self._timing, self._attachments, None
        assert timing is not None and attachments is not None
        with attachments:
            # What follows the last step() is a step of its own only if it ran the model to the end.
            if error_type is None and (timing.steps == 0 or timing.step_has_work()):
                timing.end()

    @property
    def profile(self) -> Profile:
        if self._timing is None or self._attachments is not None:
            raise RuntimeError("the profile is ready once the Profiler's with block has ended")
        if self._timing.steps == 0:
            raise RuntimeError("there is no profile: the block raised before a step was complete")
        if self._profile is None:
            self._profile = Profile(self._timing.record({}))
        return self._profile
