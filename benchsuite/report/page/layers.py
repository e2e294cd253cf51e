"""The tables of one run's page: its layers, the layers that changed, and its environment."""

from heapq import nlargest

from benchsuite.analysis.environment import all_facts
from benchsuite.profiler.query.layer_views import outside_rows
from benchsuite.profiler.render.nodes import name_of, total
from benchsuite.profiler.render.summary import ACTIVITY_HEADERS, fused_rows, owner_name
from benchsuite.report.grid import Cell, Grid, decimal, numeric, size, words
from benchsuite.results.comparison import Comparison
from benchsuite.results.profile import Layer, ProfileRecord
from benchsuite.results.result import Result

MOST_LAYERS = 5000
_ORDER = ("Layer", "Type", "Calls", "Forward ms", "Backward ms", "Total ms", "Own ms", "Share")
_WITHOUT_OTHER_THREADS = ("Forward ms", "Backward ms", "Total ms", "Own ms", "Host ms", "Peak", "Own peak", "Saved")


def _share(ms: float | None, profile: ProfileRecord) -> Cell:
    share = None if ms is None else ms / profile.step_ms
    return numeric(share, f"{share or 0:.1%}")


def _layer_cells(layer: Layer, profile: ProfileRecord) -> dict[str, Cell]:
    flops = size(total([layer.forward_flops, layer.backward_flops]))
    if layer.uncounted and flops.key is not None:
        flops = flops._replace(text=f"≥{flops.text}", hint=f"Not counted: {', '.join(layer.uncounted)}")
    cells = {
        "Layer": words(name_of(layer)),
        "Type": words(layer.type + layer.mark),
        "Calls": numeric(layer.calls),
        "Forward ms": decimal(layer.forward_ms),
        "Backward ms": decimal(layer.backward_ms),
        "Total ms": decimal(layer.total_ms),
        "Own ms": decimal(layer.self_ms),
        "Share": _share(layer.total_ms, profile),
        "Recompute ms": decimal(layer.recompute_ms),
        "Host ms": decimal(total([layer.host_forward_ms, layer.host_backward_ms])),
        "FLOPs": flops,
        "Peak": size(layer.step_peak_bytes, "B"),
        "Own peak": size(layer.self_step_peak_bytes, "B"),
        "Saved": size(layer.saved_bytes, "B"),
        "Parameters": size(layer.params),
        "Bound": words(layer.bound),
    }
    for name in _WITHOUT_OTHER_THREADS if layer.other_threads else ():
        if cells[name].key is not None:
            cells[name] = cells[name]._replace(text=f"≥{cells[name].text}", hint="Leaves out other threads")
    return cells


def layers_grid(profile: ProfileRecord) -> Grid:
    """In the model's order. If there are too many layers, only the slowest are kept."""
    kept = set(map(id, nlargest(MOST_LAYERS, profile.layers, key=lambda layer: layer.total_ms or 0)))
    records = [_layer_cells(layer, profile) for layer in profile.layers if id(layer) in kept]
    for node in outside_rows(profile):
        ms = node.values["total_ms"]
        records.append(
            {"Layer": words(node.name), "Total ms": decimal(ms), "Own ms": decimal(ms), "Share": _share(ms, profile)}
        )
    return Grid.of(records, _ORDER)


def activity_grid(profile: ProfileRecord) -> Grid:
    """Without the columns that are zero in every row."""
    activity = (profile.device_activity or [])[:MOST_LAYERS]
    columns = {header: name for header, name in ACTIVITY_HEADERS.items() if any(getattr(row, name) for row in activity)}
    return Grid.of(
        {"Layer": words(owner_name(profile, row.owner))}
        | {
            header: (decimal if name.endswith("_ms") else numeric)(getattr(row, name))
            for header, name in columns.items()
        }
        for row in activity
    )


def changed_grid(comparison: Comparison) -> Grid:
    changed = [
        (f"all {kind.layers} of this kind together, including any listed below", kind.kind, kind.delta_ms)
        for kind in comparison.kinds
    ]
    header = (
        "Change ms" if comparison.method == "pairs" or comparison.pairs else "Change ms, at the old run's machine speed"
    )
    changed += [(layer.path or "the model's own code", layer.kind, layer.delta_ms) for layer in comparison.layers]
    return Grid.of(
        {
            "Layer": words(place),
            "Kind": words(kind),
            header: Cell(f"{delta_ms:+,.3f}", delta_ms, tone="bad" if delta_ms > 0 else "good"),
        }
        for place, kind, delta_ms in changed
    )


def environment(result: Result) -> dict[str, str]:
    job = result.machine and result.machine.slurm
    facts = {"id": result.id, "started": result.started_at}
    if timing := result.timing:
        facts["processes"] = str(len(timing.samples_ms))
        facts["measured steps"] = ", ".join(str(len(steps)) for steps in timing.samples_ms)
        facts |= {"warm-up steps": ", ".join(map(str, timing.warmup_steps))} if timing.warmup_steps else {}
    facts |= {"budget": f"{result.spec.budget_s:g} s"} if result.spec.kind in ("model", "script") else {}
    facts |= all_facts(result)
    facts |= {"branch": result.source.branch} if result.source and result.source.branch else {}
    facts |= {f"tag {key}": value for key, value in result.tags.items()}
    return facts | ({"Slurm job": f"{job.job_id} on {job.node}, partition {job.partition}"} if job else {})


def fused_grid(profile: ProfileRecord) -> Grid:
    return Grid.of(
        {name: words(text) for name, text in row.items()} | {"Calls": numeric(group.calls), "ms": decimal(group.ms)}
        for row, group in zip(fused_rows(profile), profile.fused[:MOST_LAYERS], strict=False)
    )
