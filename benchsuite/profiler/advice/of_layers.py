"""The checks that need only a default profile."""

from collections import defaultdict
from math import inf

from benchsuite.profiler.advice.findings import Finding
from benchsuite.profiler.advice.profiled_run import COSTLY_SHARE, MAX_EVIDENCE, ProfiledRun, measured
from benchsuite.profiler.render.nodes import name_of
from benchsuite.profiler.render.summary import rates_of
from benchsuite.results.profile import Layer
from benchsuite.results.units import scaled

# Each is reported if it takes at least this share of the step.
IDLE_SHARE = OVERHEAD_SHARE = OPTIMIZER_SHARE = UNATTRIBUTED_SHARE = 0.25
# A type of layer is far from the limit if it could be this many times faster.
FAR_FACTOR = 4
_IMAGE_LAYERS = ("Conv2d", "BatchNorm2d", "Pool2d")


def _own_ms(layers: list[Layer]) -> float:
    return sum(layer.self_ms or 0.0 for layer in layers)


def _headroom_ms(layers: list[Layer]) -> float:
    """If a layer's headroom is not known, all its own time counts."""
    return sum(_own_ms([layer]) if layer.self_headroom_ms is None else layer.self_headroom_ms for layer in layers)


def _by_type(layers: list[Layer]) -> list[list[Layer]]:
    """Group the layers by type. The type that could save the most time comes first."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.type].append(layer)
    return sorted(groups.values(), key=_headroom_ms, reverse=True)


def costly_layers(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    measured(profile.outside_ms)
    ranked = sorted(profile.layers, key=lambda layer: -_own_ms([layer]))[:MAX_EVIDENCE]
    costly = [layer for layer in ranked if _own_ms([layer]) >= COSTLY_SHARE * profile.step_ms]
    if not costly:
        return None
    return Finding(
        title="A few layers take much of the step",
        evidence=[
            f"{name_of(layer)} ({layer.type}): {run.part(_own_ms([layer]))}, without its children" for layer in costly
        ],
        saves_ms=run.without_slowdown(_headroom_ms(costly)),
        remedy="They would then run at the machine's limit. To save more, reduce their work.",
        command=run.commands.compiled(),
    )


def costly_optimizer(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    measured(profile.outside_ms)
    optimizer_ms = profile.optimizer_ms or 0.0
    if optimizer_ms < OPTIMIZER_SHARE * profile.step_ms:
        return None
    return Finding(
        title="The optimizer takes much of the step",
        evidence=[run.part(optimizer_ms)],
        saves_ms=run.without_slowdown(optimizer_ms),
        remedy="Create the optimizer with fused=True, or use a larger batch.",
        command=run.commands.changed_code(),
    )


def slow_input(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    measured(profile.outside_ms)
    data_ms, workers = profile.data_ms or 0.0, profile.loader_workers
    # An accelerator may still have work while the host waits.
    saves_ms = run.without_slowdown(data_ms) if run.on_host else min(data_ms, run.idle_ms)
    if saves_ms < COSTLY_SHARE * run.step_ms:
        return None
    remedy = "Give the DataLoader workers with num_workers, so that it loads while the model works."
    if workers and workers >= (profile.cores or inf):
        remedy = "Its workers already use every core. Do less for each sample, or prepare the samples once beforehand."
    elif workers:
        remedy = "Raise the DataLoader's num_workers, or do less for each sample."
    if workers:
        remedy += " With short epochs, set persistent_workers=True."
    has = "" if workers is None else f", and it has {workers or 'no'} worker(s)"
    return Finding(
        title="The step waits for its data",
        evidence=[f"The DataLoader takes {run.part(data_ms)}{has}"],
        saves_ms=saves_ms,
        remedy=remedy,
        command=run.commands.changed_code(),
    )


def work_outside_model(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    outside_ms = measured(profile.unattributed_ms)
    if outside_ms < UNATTRIBUTED_SHARE * profile.step_ms or profile.layers[0].total_ms is None:
        return None
    return Finding(
        title="Much of the step is outside the model, its loss and its optimizer",
        evidence=[
            f"The unattributed time is {run.part(outside_ms)}",
            *(f"{line.where}: {run.ms(line.ms)} in {line.text}" for line in profile.unattributed_lines or ()),
        ][: 1 + MAX_EVIDENCE],
        saves_ms=run.without_slowdown(outside_ms),
        remedy="If the step makes its own batches, use a DataLoader with workers. The call graph shows what it does.",
        command=run.commands.changed_code(),
    )


def idle_accelerator(run: ProfiledRun) -> Finding | None:
    if run.on_host or run.idle_ms < IDLE_SHARE * measured(run.profile.clean_step_ms):
        return None
    return Finding(
        title="The accelerator is idle for much of the step",
        evidence=[f"Kernels run for {run.step_ms - run.idle_ms:,.3f} ms of a clean step's {run.step_ms:,.3f} ms"],
        saves_ms=run.idle_ms,
        remedy="Launch the kernels as a CUDA graph, or use a larger batch so that each does more work.",
        command=run.commands.graphed(),
    )


def python_overhead(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    root = profile.layers[0]
    if run.on_host:
        lost_ms = run.without_slowdown(measured(profile.overhead_ms))
        evidence = [f"Overhead-bound layers waste {lost_ms / run.step_ms:.0%} of the step"]
    else:
        host_ms = measured(root.host_forward_ms) + (root.host_backward_ms or 0.0)
        lost_ms = min(run.idle_ms, host_ms - measured(root.total_ms))
        evidence = [f"The model's layers take {host_ms:,.3f} ms on the host, and {root.total_ms:,.3f} ms on the device"]
    if lost_ms < OVERHEAD_SHARE * run.step_ms:
        return None
    bound = [layer for layer in profile.layers if layer.bound == "overhead"]
    for layers in _by_type(bound)[:MAX_EVIDENCE]:
        calls = sum(layer.calls or 0 for layer in layers)
        evidence.append(f"{layers[0].type}: {run.ms(_own_ms(layers))} in {calls:,g} call(s)")
    return Finding(
        title="The step is bound by Python and the cost of calling operators",
        evidence=evidence,
        saves_ms=lost_ms,
        remedy="Compile the model, or give each call more work with a larger batch.",
        command=run.commands.compiled() if run.on_host else run.commands.graphed(),
    )


def far_from_limit(run: ProfiledRun) -> Finding | None:
    profile = run.profile
    limits = measured(profile.limits)
    working = [layer for layer in profile.layers if layer.bound in ("compute", "memory") and layer.self_moved_bytes]
    far = [
        layers
        for layers in _by_type(working)
        if _headroom_ms(layers) >= max(COSTLY_SHARE * profile.step_ms, (1 - 1 / FAR_FACTOR) * _own_ms(layers))
    ][:MAX_EVIDENCE]
    if not far:
        return None
    evidence = [
        f"{len(layers)} × {layers[0].type}: {run.ms(_own_ms(layers))}, but at peak speed they would take only"
        f" {run.ms(_own_ms(layers) - _headroom_ms(layers))}"
        for layers in far
    ]
    rates = rates_of(limits)
    of_images = far[0][0].type.endswith(_IMAGE_LAYERS) and not run.commands.spec.channels_last
    return Finding(
        title="Some layers run far below the machine's peak speed",
        evidence=[*evidence, f"The machine reaches {rates}"],
        saves_ms=run.without_slowdown(sum(map(_headroom_ms, far))),
        remedy="Try another memory format, or compile the model. Either may select faster kernels.",
        command=run.commands.other_layout() if of_images else run.commands.compiled(),
    )


def gradients_in_eval(run: ProfiledRun) -> Finding | None:
    root = run.profile.layers[0]
    measured(root.peak_bytes)
    if root.backward_flops is not None or root.saved_bytes is None:
        return None
    return Finding(
        title="Gradients are recorded, but backward never runs",
        evidence=[f"The model keeps {scaled(root.saved_bytes, 'B')} for backward, but the step has no backward pass"],
        saves_ms=run.headroom_ms,
        saves_bytes=root.saved_bytes,
        remedy="Use torch.no_grad() or torch.inference_mode(), and check that the model does not enable gradients.",
        command=run.commands.changed_code(),
    )


def too_many_threads(run: ProfiledRun) -> Finding | None:
    threads, cores = measured(run.profile.threads), measured(run.profile.cores)
    if not run.on_host or threads <= max(cores, 1):
        return None
    return Finding(
        title="There are more threads than cores",
        evidence=[f"{threads} threads share {cores:g} core(s)"],
        saves_ms=run.step_ms,
        remedy="Use fewer threads. A thread that waits for a core slows every layer, so the limit is the whole step.",
        command=run.commands.with_flags(f"--threads {max(int(cores), 1)}"),
    )
