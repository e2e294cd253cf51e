"""The causes that no single setting removes. A check raises UsageError if the profile lacks the values it needs."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from benchsuite.profiler.advice.candidates import LARGE_SHARE, cuda_graphs, waiting_for_data_ms
from benchsuite.profiler.advice.findings import MAX_EVIDENCE, Finding, ProfiledRun, Ranked, measured, own_ms
from benchsuite.profiler.query.operator_views import calling_frame, frame_name, sites_of
from benchsuite.profiler.render.nodes import name_of
from benchsuite.profiler.render.summary import IDLE_PHRASES
from benchsuite.results.modes import added_by_slow_steps
from benchsuite.results.modes import slow_steps as slow_among
from benchsuite.results.profile import IdleCause, Site
from benchsuite.results.units import scaled

UNATTRIBUTED_SHARE = 0.25
_IDLE_REMEDIES: dict[IdleCause, str] = {
    "data": "Give the DataLoader more workers and pinned memory, or do less for each sample.",
    "synchronization": "Read values such as loss.item() less often, and keep conditions in tensors.",
    "host": "The host is too slow. Launch the kernels as a CUDA graph, or give each more work with a larger batch.",
    "device": "Launched kernels wait for another stream or rank, or are very short. Look at the gaps in the trace.",
}
_ONE_PAUSE = "One gap is most of that time. Find what the host does in it. If that is start-up, record later steps."


def _code_change(run: ProfiledRun, kind: str, title: str, evidence: list[str], remedy: str, ms: float) -> Ranked:
    command = run.ab_command()
    return Ranked(
        Finding(kind=kind, title=title, evidence=evidence, remedy=remedy, saves_ms=ms, command=command), ms / 2
    )


def idle_accelerator(run: ProfiledRun) -> Ranked | None:
    profile = run.profile
    if run.on_host or (ms := run.idle_ms) < LARGE_SHARE * run.step_ms:
        return None
    causes = sorted((profile.idle_ms_by_cause or {}).items(), key=lambda item: -item[1]) or [("host", 0.0)]
    evidence, total_ms = [f"It has no kernel to run for {run.share(ms)}"], sum(each for _, each in causes)
    evidence += (
        f"{each / total_ms:.0%} of that is {IDLE_PHRASES[cause]}" for cause, each in causes if each > total_ms / 20
    )
    worst = max(profile.device_activity or (), key=lambda row: row.idle_ms, default=None)
    if worst and worst.idle_ms > total_ms / 4:
        owner = name_of(profile.layers[worst.owner]) if isinstance(worst.owner, int) else worst.owner
        evidence.append(f"The most is in {owner}, whose longest gap is {worst.longest_gap_ms:,.3f} ms")
    cause = causes[0][0]
    is_one_pause = cause == "host" and worst is not None and worst.longest_gap_ms > ms / 2
    graphs = next(cuda_graphs(run), None) if cause == "host" and not is_one_pause else None
    finding = Finding(
        kind="idle_accelerator",
        title="The accelerator is idle for much of the step",
        evidence=evidence,
        remedy=_ONE_PAUSE if is_one_pause else _IDLE_REMEDIES[cause],
        saves_ms=ms,
        how=graphs.how if graphs else None,
        command=run.ab_command(graphs.flags if graphs else ()),
    )
    return Ranked(finding, 0.7 * (ms - waiting_for_data_ms(run)) if profile.loader_workers is not None else 0.7 * ms)


def exposed_communication(run: ProfiledRun) -> Ranked | None:
    profile, imported = run.profile, run.result and run.result.imported
    if not (by_name := {name: ms for name, ms in profile.communication_ms.items() if ms >= profile.step_ms / 200}):
        return None
    exposed_ms = sum(profile.communication_ms.values())
    evidence = [
        f"{name}: {run.share(run.clean_ms(ms))}" for name, ms in sorted(by_name.items(), key=lambda item: -item[1])
    ]
    whole_ms = (
        imported.communication_ms if imported else sum(row.collective_ms for row in profile.device_activity or ())
    )
    if whole_ms and whole_ms >= exposed_ms:
        evidence.append(
            f"Of the collectives' {whole_ms:,.3f} ms, {1 - exposed_ms / whole_ms:.0%} overlaps with computing"
        )
    remedy = (
        "This includes the wait for slower ranks, so compare the ranks first. Then exchange less: accumulate gradients"
        " under no_sync(), use a larger batch for each rank, or compress the gradients with a DDP communication hook."
    )
    title = "The step waits for communication"
    return _code_change(run, "exposed_communication", title, evidence, remedy, run.clean_ms(exposed_ms))


def graph_breaks(run: ProfiledRun) -> Ranked | None:
    profile, imported = run.profile, run.result and run.result.imported
    evidence = [f"{each.where}: {each.reason}" for each in profile.graph_breaks[:MAX_EVIDENCE]]
    if imported and imported.graph_breaks:
        evidence = [f"The trace has {imported.graph_breaks} compiled function(s) that go on after a break"]
    if not evidence:
        return None
    remedy = (
        "Each break ends a graph, so nothing is fused across it. Move that line out of the model, or keep its values in"
        " tensors. TORCH_LOGS=graph_breaks explains each."
    )
    layers = {layer for each in profile.graph_breaks for layer in each.layers}
    ms = run.clean_ms(own_ms(profile.layers[layer] for layer in layers))
    found = _code_change(run, "graph_breaks", "The compiled model has graph breaks", evidence, remedy, ms)
    return Ranked(found.finding, max(found.worth_ms, run.step_ms / 20))  # What fusing would save cannot be measured.


def slow_steps(run: ProfiledRun) -> Ranked | None:
    """The steps of a model are all alike, so its slow steps are the machine's."""
    result = run.result
    if not (result and result.timing and (result.timing.statistic == "mean" or result.imported)):
        return None
    processes = [(times, slow_among(times)) for times in result.timing.samples_ms]
    if not all(slow for _, slow in processes):
        return None
    steps, count = sum(len(times) for times, _ in processes), sum(len(slow) for _, slow in processes)
    ms = sum(map(added_by_slow_steps, result.timing.samples_ms)) / steps
    causes = result.script.slow_steps if result.script else None
    if causes is not None and sum(cause.share * cause.ms for cause in causes) < ms / 3:  # They did not come again.
        return None
    evidence = [f"{count:,} of {steps:,} steps were slow, which adds {run.share(ms)}"]
    evidence += (cause.description for cause in (causes or ())[:MAX_EVIDENCE])
    return _code_change(run, "slow_steps", "A few slow steps take much time", evidence, "Do that work less often.", ms)


def slow_data_set(run: ProfiledRun) -> Ranked | None:
    workers, ms = run.profile.loader_workers, waiting_for_data_ms(run)
    if run.profile.streams_data:
        evidence = [f"The wait for an IterableDataset takes {run.share(ms)}, with {workers or 'no'} worker(s)"]
        remedy = "Divide its samples among the workers with get_worker_info(), and only then raise num_workers."
        return _code_change(run, "slow_input", "The step waits for its data", evidence, remedy, ms)
    if not (workers and run.profile.cores and workers >= int(run.profile.cores)):
        return None
    evidence = [f"The wait for the DataLoader takes {run.share(ms)}, and its {workers} worker(s) use every core"]
    remedy = "Do less for each sample, or prepare the samples once. With short epochs, set persistent_workers=True."
    return _code_change(run, "slow_input", "The step waits for its data", evidence, remedy, ms)


def work_outside_model(run: ProfiledRun) -> Ranked | None:
    profile = run.profile
    outside_ms = measured(profile.unattributed_ms)
    if outside_ms < UNATTRIBUTED_SHARE * profile.step_ms or profile.layers[0].total_ms is None:
        return None
    evidence = [f"The unattributed time is {run.share(ms := run.clean_ms(outside_ms))}"]
    for line in (profile.unattributed_lines or ())[:MAX_EVIDENCE]:
        evidence.append(f"{line.where}: {run.share(run.clean_ms(line.ms))}{line.text and f', in {line.text}'}")
    title = "Much of the step is outside the model, its loss and its optimizer"
    remedy = "Do that work less often. If it prepares data, move it into a DataLoader's workers."
    return _code_change(run, "work_outside_model", title, evidence, remedy, ms)


def gradients_in_eval(run: ProfiledRun) -> Ranked | None:
    root = run.profile.layers[0]
    measured(root.peak_bytes)
    if root.backward_flops is not None or root.saved_bytes is None:
        return None
    finding = Finding(
        kind="gradients_in_eval",
        title="Gradients are recorded, but backward never runs",
        evidence=[f"The model keeps {scaled(root.saved_bytes, 'B')} for backward, but the step has no backward pass"],
        remedy="Use torch.no_grad() or torch.inference_mode(), and check that the model does not enable gradients.",
        saves_ms=run.clean_ms(root.total_ms or 0.0),
        saves_bytes=root.saved_bytes,
        command=run.ab_command(),
    )
    return Ranked(finding, run.step_ms / 10)


def _by_line(run: ProfiledRun, sites: list[Site], ms: Callable[[Site], float | None]) -> list[str]:
    groups = defaultdict(list)
    for site in sites:
        groups[calling_frame(site, run.profile.frames or ())].append(site)

    def time_ms(group: Iterable[Site]) -> float:
        return sum(ms(site) or 0.0 for site in group)

    lines = []
    for frame, group in sorted(groups.items(), key=lambda item: -time_ms(item[1]))[:MAX_EVIDENCE]:
        longest = max(group, key=lambda site: time_ms([site])).name
        code = f": {frame.text}" if frame and frame.text else ""
        lines.append(f"{frame_name(frame)}: {run.share(run.clean_ms(time_ms(group)))}, most of it in {longest}{code}")
    return lines


def layout_conversions(run: ProfiledRun) -> Ranked | None:
    sites = [site for site in sites_of(run.profile) if site.layout_ms]
    measured(run.profile.outside_ms)
    if not sites:
        return None
    title, evidence = (
        "Tensors are copied only to change their layout",
        _by_line(run, sites, lambda site: site.layout_ms),
    )
    remedy = "Use one memory format in the whole model, or compile it so that the copies are fused."
    ms = run.clean_ms(sum(site.layout_ms or 0.0 for site in sites))
    return _code_change(run, "layout_conversions", title, evidence, remedy, ms)


def unfused_attention(run: ProfiledRun) -> Ranked | None:
    if not (sites := [site for site in sites_of(run.profile) if site.remark == "attention"]):
        return None
    remedy = "Call torch.nn.functional.scaled_dot_product_attention."
    if any(site.name == "aten::scaled_dot_product_attention" for site in sites):
        remedy = (
            "scaled_dot_product_attention fell back to unfused operators. It does so on a CPU with dropout, with a mask"
            " that needs a gradient, or for inputs without four dimensions."
        )
    title, ms = "Attention writes all its scores to memory", run.clean_ms(sum(site.ms or 0.0 for site in sites))
    found = _code_change(run, "unfused_attention", title, _by_line(run, sites, lambda site: site.ms), remedy, ms)
    return Ranked(found.finding, ms / 5)  # A fused kernel does the same products.


def host_synchronisation(run: ProfiledRun) -> Ranked | None:
    profile = run.profile
    if not (sites := [site for site in sites_of(profile) if site.remark == "wait"]):
        return None
    ms = run.clean_ms(sum(site.ms or 0.0 for site in sites))
    if not run.on_host:  # While the host waits, the device works. Only the gap after each wait is lost.
        ms = min(measured(profile.idle_ms_by_cause)["synchronization"], run.idle_ms)
    evidence = [
        f"{sum(site.calls for site in sites):,g} call(s) in each step need a tensor's values, and cost {run.share(ms)}",
        *_by_line(run, sites, lambda site: site.ms if run.on_host else site.host_ms),
    ]
    remedy = "Keep such values in tensors, and use torch.where instead of branches and masks."
    return _code_change(run, "host_synchronisation", "The host waits for values inside the step", evidence, remedy, ms)


CHECKS = (
    idle_accelerator,
    exposed_communication,
    graph_breaks,
    slow_steps,
    slow_data_set,
    work_outside_model,
    gradients_in_eval,
    layout_conversions,
    unfused_attention,
    host_synchronisation,
)
