"""The checks that need operators, or the Python lines that called them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.profiler.advice.findings import Finding
from benchsuite.profiler.advice.profiled_run import COSTLY_SHARE, MAX_EVIDENCE, ProfiledRun, measured
from benchsuite.profiler.query.answer import answer
from benchsuite.profiler.query.operator_views import calling_frame, frame_name, sites_of
from benchsuite.profiler.query.options import Query, View
from benchsuite.results.profile import Site

# Layout copies are reported if they take at least this share of the step.
LAYOUT_SHARE = 0.02


def _costly(run: ProfiledRun, view: View, title: str) -> Finding | None:
    measured(run.profile.outside_ms)
    rows = answer(run.profile, Query(view=view, within=".*", top=MAX_EVIDENCE)).rows
    rows = [row for row in rows if (row["share"] or 0) >= COSTLY_SHARE]
    if not rows:
        return None

    def described(row: dict[str, Any]) -> str:
        code = f": {row['code']}" if row.get("code") else ""
        return f"{row['name']}: {run.ms(row['total_ms'])}, {row['share']:.0%} of the time of all {view}s{code}"

    limits = run.profile.limits
    floors_ms = [1000 * (row["flops"] or 0) / limits.flops_per_s if limits else 0.0 for row in rows]
    above_floor_ms = sum(max(row["total_ms"] - floor_ms, 0.0) for row, floor_ms in zip(rows, floors_ms, strict=True))
    return Finding(
        title=title,
        evidence=list(map(described, rows)),
        saves_ms=min(run.without_slowdown(above_floor_ms), run.headroom_ms),
        remedy="Compiling may fuse them with their neighbours, or choose other kernels.",
        command=run.commands.compiled(),
    )


def costly_operators(run: ProfiledRun) -> Finding | None:
    return _costly(run, "operator", "A few operators take much of the time")


def costly_lines(run: ProfiledRun) -> Finding | None:
    if any(site.samples is None for site in sites_of(run.profile)):
        raise UsageError("The lines of compiled layers have no times.")
    return _costly(run, "line", "A few Python lines take much of the time")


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
        lines.append(f"{frame_name(frame)}: {run.ms(time_ms(group))}, the largest part in {longest}{code}")
    return lines


def layout_conversions(run: ProfiledRun) -> Finding | None:
    sites = [site for site in sites_of(run.profile) if site.layout_ms]
    measured(run.profile.outside_ms)
    copying_ms = run.without_slowdown(sum(site.layout_ms or 0.0 for site in sites))
    if copying_ms < LAYOUT_SHARE * run.step_ms:
        return None
    of_images = any(layer.type == "Conv2d" for layer in run.profile.layers)
    return Finding(
        title="Tensors are copied only to change their memory layout",
        evidence=_by_line(run, sites, lambda site: site.layout_ms),
        saves_ms=copying_ms,
        remedy="Use one memory format in the whole model, or compile it so that the copies are fused.",
        command=run.commands.other_layout() if of_images else run.commands.compiled(),
    )


def unfused_attention(run: ProfiledRun) -> Finding | None:
    sites = [site for site in sites_of(run.profile) if site.remark == "attention"]
    if not sites:
        return None
    floor_ms = 1000 * sum(site.flops or 0 for site in sites) / measured(run.profile.limits).flops_per_s
    fell_back = any(site.name == "aten::scaled_dot_product_attention" for site in sites)
    return Finding(
        title="Attention does not use a fused kernel, and writes all its scores to memory",
        evidence=_by_line(run, sites, lambda site: site.ms),
        saves_ms=run.without_slowdown(max(sum(site.ms or 0.0 for site in sites) - floor_ms, 0.0)),
        remedy=(
            "scaled_dot_product_attention fell back to unfused operators. It does so on a CPU with dropout, with a mask"
            " that needs a gradient, or for inputs without four dimensions."
            if fell_back
            else "Call torch.nn.functional.scaled_dot_product_attention, or compile the model, which may fuse it."
        ),
        command=run.commands.changed_code() if fell_back or run.commands.spec.compile else run.commands.compiled(),
    )


def host_synchronisation(run: ProfiledRun) -> Finding | None:
    sites = [site for site in sites_of(run.profile) if site.remark == "wait"]
    if not sites:
        return None
    summary = f"{sum(site.calls for site in sites):,g} call(s) in each step need a tensor's values on the host"
    return Finding(
        title="The host waits for values inside the step",
        evidence=[summary, *_by_line(run, sites, lambda site: site.ms if run.on_host else site.host_ms)],
        saves_ms=run.without_slowdown(sum(site.ms or 0.0 for site in sites)) if run.on_host else run.idle_ms,
        remedy=("It costs little on a CPU, but on a GPU each call waits for all queued kernels. " * run.on_host)
        + "Keep such values in tensors, and use torch.where instead of branches and masks.",
        command=run.commands.changed_code(),
    )
