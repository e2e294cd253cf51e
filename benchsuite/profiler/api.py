"""The profiler's two entrances: `profile`, which runs every pass, and `Profiler`, which times the caller's loop."""

from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean, median
from typing import Self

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
    columns, peak_bytes, curve = measure_memory(tree, step, where)
    timing = TimePass(tree, where, keep_steps=True)
    # Consecutive steps, so that work which comes every other step is neither always nor never seen. Clean ones lie on
    # both sides, which cancels a steady drift.
    clean_ms = [wall_ms(step, where) for _ in range(steps // 2)]
    with timing.tracker.attached():
        profiled_ms = [_timed_step_ms(timing, step, where) for _ in range(steps)]
    clean_ms += [wall_ms(step, where) for _ in range(steps - steps // 2)]

    record = timing.record(columns | counts.columns(len(tree)))
    record.clean_step_ms = median(clean_ms)
    record.slowdown = fmean(profiled_ms) / fmean(clean_ms)
    if record.step_sd_ms and record.step_sd_ms > UNEVEN_STEPS * record.step_ms:
        record.notes.append("The steps differ widely. FLOPs and memory are of single steps, and may not be typical.")
    record.peak_bytes, record.memory_curve = peak_bytes, curve
    record.uncounted = sorted(set().union(*counts.uncounted.values()))
    record.threads, record.cores = torch.get_num_threads(), usable_cores()
    _compare_with_limits(record, counts, where)
    if stacks:
        record.frames, record.sites = trace_stacks(tree, step, where, steps)
    if flow:
        record.flow = follow_data(tree, step)
    if call_graph:
        record.call_graph = functions_of(under_cprofile(step)[0])
    if not operators:
        return Profile(record)
    by_owner, timeline = trace_operators(tree, step, where, steps)
    for index, layer in enumerate(record.layers):
        layer.operators = None if layer.calls is None else by_owner.get(index, [])
    record.outside_operators = {owner: rows for owner, rows in by_owner.items() if isinstance(owner, str)}
    return Profile(record, timeline)


def _timed_step_ms(timing: TimePass, step: Callable[[], object], device: torch.device) -> float:
    timing.begin()
    try:
        elapsed_ms = wall_ms(step, device)
        timing.end()
    finally:
        timing.abandon()
    return elapsed_ms


def _compare_with_limits(record: ProfileRecord, counts: Counts, device: torch.device) -> None:
    if record.outside_ms is None:
        return
    floating = [dtype for dtype, _ in counts.flops_by_dtype.most_common() if dtype.is_floating_point]
    dtype = floating[0] if floating and floating[0].itemsize > 1 else torch.float32
    try:
        record.limits = limits_of(device, dtype)
    except torch.OutOfMemoryError:
        record.notes.append("The device had too little free memory to measure its limits.")
    else:
        record.overhead_ms = add_roofline(record.layers, counts.places, counts.work_by_slot(), record.limits)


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
            attachments.enter_context(self._timing.tracker.attached())
            attachments.callback(self._timing.abandon)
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
