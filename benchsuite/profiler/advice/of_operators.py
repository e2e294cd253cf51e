"""The checks that need operators, or the Python lines that issued them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.profiler.advice.case import COSTLY_SHARE, MOST_EVIDENCE, Case, measured
from benchsuite.profiler.advice.findings import Finding
from benchsuite.profiler.query.answer import answer
from benchsuite.profiler.query.operator_views import frame_name, issuing_frame, sites_of
from benchsuite.profiler.query.options import Query, View
from benchsuite.results.profile import Site

# Of the step, from which copies are worth a finding.
LAYOUT_SHARE = 0.02


def _costly(case: Case, view: View, title: str) -> Finding | None:
    measured(case.profile.outside_ms)
    rows = answer(case.profile, Query(view=view, within=".*", top=MOST_EVIDENCE)).rows
    rows = [row for row in rows if (row["share"] or 0) >= COSTLY_SHARE]
    if not rows:
        return None

    def described(row: dict[str, Any]) -> str:
        code = f": {row['code']}" if row.get("code") else ""
        return f"{row['name']}: {row['total_ms']:,.3f} ms, {row['share']:.0%} of all operators' time{code}"

    limits = case.profile.limits
    floors_ms = [1000 * (row["flops"] or 0) / limits.flops_per_s if limits else 0.0 for row in rows]
    above_floor_ms = sum(max(row["total_ms"] - floor_ms, 0.0) for row, floor_ms in zip(rows, floors_ms, strict=True))
    return Finding(
        title=title,
        evidence=list(map(described, rows)),
        saves_ms=min(above_floor_ms, case.headroom_ms),
        remedy="Compiling may fuse them with their neighbours, or choose other kernels.",
        command=case.trials.compiled(),
    )


def costly_operators(case: Case) -> Finding | None:
    return _costly(case, "operator", "A few operators take much of the time")


def costly_lines(case: Case) -> Finding | None:
    if any(site.samples is None for site in sites_of(case.profile)):
        raise UsageError("The lines of compiled layers have no times.")
    return _costly(case, "line", "A few Python lines issue much of the work")


def _by_line(case: Case, sites: list[Site], ms: Callable[[Site], float | None]) -> list[str]:
    groups = defaultdict(list)
    for site in sites:
        groups[issuing_frame(site, case.profile.frames or ())].append(site)

    def time_ms(group: Iterable[Site]) -> float:
        return sum(ms(site) or 0.0 for site in group)

    lines = []
    for frame, group in sorted(groups.items(), key=lambda item: -time_ms(item[1]))[:MOST_EVIDENCE]:
        longest = max(group, key=lambda site: time_ms([site])).name
        code = f": {frame.text}" if frame and frame.text else ""
        lines.append(f"{frame_name(frame)}: {time_ms(group):,.3f} ms, led by {longest}{code}")
    return lines


def layout_conversions(case: Case) -> Finding | None:
    sites = [site for site in sites_of(case.profile) if site.layout_ms]
    measured(case.profile.outside_ms)
    copying_ms = sum(site.layout_ms or 0.0 for site in sites)
    if copying_ms < LAYOUT_SHARE * case.step_ms:
        return None
    of_images = any(layer.type == "Conv2d" for layer in case.profile.layers)
    return Finding(
        title="Tensors are copied only to change their memory layout",
        evidence=_by_line(case, sites, lambda site: site.layout_ms),
        saves_ms=copying_ms,
        remedy="Keep one layout throughout, or let the compiler fuse the copies away.",
        command=case.trials.other_layout() if of_images else case.trials.compiled(),
    )


def unfused_attention(case: Case) -> Finding | None:
    sites = [site for site in sites_of(case.profile) if site.remark == "attention"]
    if not sites:
        return None
    floor_ms = 1000 * sum(site.flops or 0 for site in sites) / measured(case.profile.limits).flops_per_s
    fell_back = any(site.name == "aten::scaled_dot_product_attention" for site in sites)
    return Finding(
        title="Attention misses the fused kernel, and writes out all its scores",
        evidence=_by_line(case, sites, lambda site: site.ms),
        saves_ms=max(sum(site.ms or 0.0 for site in sites) - floor_ms, 0.0),
        remedy=(
            "scaled_dot_product_attention fell back on plain operators, as it does on a CPU with dropout, with a mask"
            " that needs a gradient, or for inputs without four dimensions."
            if fell_back
            else "Call torch.nn.functional.scaled_dot_product_attention, or let the compiler try to."
        ),
        command=case.trials.changed_code() if fell_back or case.trials.spec.compile else case.trials.compiled(),
    )


def host_synchronisation(case: Case) -> Finding | None:
    sites = [site for site in sites_of(case.profile) if site.remark == "wait"]
    if not sites:
        return None
    summary = f"{sum(site.calls for site in sites):,g} call(s) in each step need a tensor's values on the host"
    return Finding(
        title="The host waits for values inside the step",
        evidence=[summary, *_by_line(case, sites, lambda site: site.ms if case.on_host else site.host_ms)],
        saves_ms=sum(site.ms or 0.0 for site in sites) if case.on_host else case.idle_ms,
        remedy=("It costs little on a CPU, but each would drain an accelerator's queue. " * case.on_host)
        + "Keep such values in tensors, and use torch.where in place of branches and masks.",
        command=case.trials.changed_code(),
    )
