"""The checks that need only a default profile."""

from collections import defaultdict

from benchsuite.profiler.advice.case import COSTLY_SHARE, MOST_EVIDENCE, Case, measured
from benchsuite.profiler.advice.findings import Finding
from benchsuite.profiler.render.nodes import name_of
from benchsuite.results.profile import Layer
from benchsuite.results.units import scaled

# Shares of the step from which each is worth a finding.
IDLE_SHARE = OVERHEAD_SHARE = OPTIMIZER_SHARE = 0.25
# A type of layer is far from the limit if it could be this many times faster.
FAR_FACTOR = 4
_IMAGE_LAYERS = ("Conv2d", "BatchNorm2d", "Pool2d")


def _own_ms(layers: list[Layer]) -> float:
    return sum(layer.self_ms or 0.0 for layer in layers)


def _headroom_ms(layers: list[Layer]) -> float:
    """All of a layer's time, if its floor is not known."""
    return sum(_own_ms([layer]) if layer.self_headroom_ms is None else layer.self_headroom_ms for layer in layers)


def _by_type(layers: list[Layer]) -> list[list[Layer]]:
    """The type with the most to win comes first."""
    groups = defaultdict(list)
    for layer in layers:
        groups[layer.type].append(layer)
    return sorted(groups.values(), key=_headroom_ms, reverse=True)


def costly_layers(case: Case) -> Finding | None:
    profile = case.profile
    measured(profile.outside_ms)
    ranked = sorted(profile.layers, key=lambda layer: -_own_ms([layer]))[:MOST_EVIDENCE]
    costly = [layer for layer in ranked if _own_ms([layer]) >= COSTLY_SHARE * profile.step_ms]
    if not costly:
        return None
    return Finding(
        title="A few layers take much of the step",
        evidence=[
            f"{name_of(layer)} ({layer.type}): {layer.self_ms:,.3f} ms of its own,"
            f" {_own_ms([layer]) / profile.step_ms:.0%} of the profiled step"
            for layer in costly
        ],
        saves_ms=case.unslowed(_headroom_ms(costly)),
        remedy="That is at the machine's limit. To gain more, give them less to do.",
        command=case.trials.compiled(),
    )


def costly_optimizer(case: Case) -> Finding | None:
    profile = case.profile
    measured(profile.outside_ms)
    optimizer_ms = profile.optimizer_ms or 0.0
    if optimizer_ms < OPTIMIZER_SHARE * profile.step_ms:
        return None
    return Finding(
        title="The optimizer takes much of the step",
        evidence=[f"{optimizer_ms:,.3f} ms, {optimizer_ms / profile.step_ms:.0%} of the profiled step"],
        saves_ms=case.unslowed(optimizer_ms),
        remedy="Give it fused=True, or spread its cost over a larger batch.",
        command=case.trials.changed_code(),
    )


def idle_accelerator(case: Case) -> Finding | None:
    if case.on_host or case.idle_ms < IDLE_SHARE * measured(case.profile.clean_step_ms):
        return None
    return Finding(
        title="The accelerator is idle for much of the step",
        evidence=[f"Kernels run for {case.step_ms - case.idle_ms:,.3f} ms of a clean step's {case.step_ms:,.3f} ms"],
        saves_ms=case.idle_ms,
        remedy="Launch the kernels as a CUDA graph, or give each more work with a larger batch.",
        command=case.trials.graphed(),
    )


def python_overhead(case: Case) -> Finding | None:
    profile = case.profile
    root = profile.layers[0]
    if case.on_host:
        lost_ms = case.unslowed(measured(profile.overhead_ms))
        evidence = [f"Layers that are bound by overhead lose {lost_ms / case.step_ms:.0%} of the step to it"]
    else:
        host_ms = measured(root.host_forward_ms) + (root.host_backward_ms or 0.0)
        lost_ms = min(case.idle_ms, host_ms - measured(root.total_ms))
        evidence = [f"The model's layers take {host_ms:,.3f} ms on the host, and {root.total_ms:,.3f} ms on the device"]
    if lost_ms < OVERHEAD_SHARE * case.step_ms:
        return None
    bound = [layer for layer in profile.layers if layer.bound == "overhead"]
    for layers in _by_type(bound)[:MOST_EVIDENCE]:
        calls = sum(layer.calls or 0 for layer in layers)
        evidence.append(f"{layers[0].type}: {_own_ms(layers):,.3f} ms in {calls:,g} call(s)")
    return Finding(
        title="The step is bound by Python and the cost of calling operators",
        evidence=evidence,
        saves_ms=lost_ms,
        remedy="Compile the model, or give each call more work with a larger batch.",
        command=case.trials.compiled() if case.on_host else case.trials.graphed(),
    )


def far_from_limit(case: Case) -> Finding | None:
    profile = case.profile
    limits = measured(profile.limits)
    working = [layer for layer in profile.layers if layer.bound in ("compute", "memory") and layer.self_moved_bytes]
    far = [
        layers
        for layers in _by_type(working)
        if _headroom_ms(layers) >= max(COSTLY_SHARE * profile.step_ms, (1 - 1 / FAR_FACTOR) * _own_ms(layers))
    ][:MOST_EVIDENCE]
    if not far:
        return None
    evidence = [
        f"{len(layers)} × {layers[0].type}: {_own_ms(layers):,.3f} ms, where their FLOPs and bytes need"
        f" {_own_ms(layers) - _headroom_ms(layers):,.3f} ms"
        for layers in far
    ]
    rates = f"{scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype} and {scaled(limits.bytes_per_s, 'B/s')}"
    of_images = far[0][0].type.endswith(_IMAGE_LAYERS) and not case.trials.spec.channels_last
    return Finding(
        title="Some layers are far from the machine's limit",
        evidence=[*evidence, f"The machine reaches {rates}"],
        saves_ms=case.unslowed(sum(map(_headroom_ms, far))),
        remedy="Other kernels may come closer: those for another memory layout, or compiled ones.",
        command=case.trials.other_layout() if of_images else case.trials.compiled(),
    )


def gradients_in_eval(case: Case) -> Finding | None:
    root = case.profile.layers[0]
    measured(root.peak_bytes)
    if root.backward_flops is not None or root.saved_bytes is None:
        return None
    return Finding(
        title="Gradients are recorded, but backward never runs",
        evidence=[f"The model keeps {scaled(root.saved_bytes, 'B')} for a backward pass that the step does not have"],
        saves_ms=case.headroom_ms,
        saves_bytes=root.saved_bytes,
        remedy="Run it under torch.no_grad() or torch.inference_mode(), and keep it from enabling gradients itself.",
        command=case.trials.changed_code(),
    )


def too_many_threads(case: Case) -> Finding | None:
    threads, cores = measured(case.profile.threads), measured(case.profile.cores)
    if not case.on_host or threads <= max(cores, 1):
        return None
    return Finding(
        title="There are more threads than cores",
        evidence=[f"{threads} threads share {cores:g} core(s)"],
        saves_ms=case.step_ms,
        remedy="Threads that wait for a core hold the others up. That slows every layer, so no closer bound is known.",
        command=case.trials.of(f"--threads {max(int(cores), 1)}"),
    )
