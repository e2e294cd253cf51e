"""The words for how a run used its GPU, and for how that changed."""

from collections.abc import Callable, Iterator

from benchsuite.analysis.gpu_changes import COUNTS
from benchsuite.report.grid import Cell, Grid, words
from benchsuite.results.comparison import Comparison, GpuChange
from benchsuite.results.gpu import GpuUse
from benchsuite.results.result import Memory, Result
from benchsuite.results.units import MISSING, scaled

# Beside a verdict of slower or faster, a metric is mentioned if it moved by this share.
NOTABLE = 0.05


def _energy(joules: float) -> str:
    return scaled(joules, "J") if joules >= 1 else f"{1000 * joules:.3g} mJ"


_SHARE, _MS, _COUNT, _MHZ, _WATTS = (
    form.format for form in ("{:.1%}", "{:,.3f} ms", "{:,g}", "{:,.0f} MHz", "{:.0f} W")
)
METRICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "busy_ms": ("GPU busy time", _MS),
    "busy_share": ("GPU busy share", _SHARE),
    "idle_ms": ("GPU idle time", _MS),
    "flops_share": ("Share of peak FLOP/s", _SHARE),
    "bandwidth_share": ("Share of peak bandwidth", _SHARE),
    "synchronizations": ("Synchronisations", _COUNT),
    "copies_to_device": ("Copies to the GPU", _COUNT),
    "copies_to_host": ("Copies to the host", _COUNT),
    "device_peak_bytes": ("Allocated memory", lambda size: scaled(size, "B")),
    "device_reserved_bytes": ("Reserved memory", lambda size: scaled(size, "B")),
    "power_w": ("Power", _WATTS),
    "power_limit_w": ("Power limit", _WATTS),
    "energy_per_step_j": ("Energy per step", _energy),
    "energy_per_sample_j": ("Energy per sample", _energy),
    "sm_clock_mhz": ("SM clock", _MHZ),
    "lowest_sm_clock_mhz": ("Lowest SM clock", _MHZ),
    "memory_clock_mhz": ("Memory clock", _MHZ),
    "temperature_c": ("Highest temperature", "{:.0f} °C".format),
    "throttled_share": ("Throttled", _SHARE),
}


def shown(name: str, value: float | None) -> str:
    return MISSING if value is None or name not in METRICS else METRICS[name][1](value)


def _phrases(record: GpuUse | Memory | None, **forms: str) -> str:
    """Those of the fields that were measured, each in its form."""
    values = {name: getattr(record, name, None) for name in forms}
    return "".join(forms[name].format(shown(name, value)) for name, value in values.items() if value is not None)


def _facts(result: Result, gpu: GpuUse) -> Iterator[tuple[str, str]]:
    yield "GPU busy", _phrases(gpu, busy_share="{} of the step", busy_ms=" (kernels run for {})")
    if result.profile and (limits := result.profile.limits):
        at_least = "at least " * bool(result.profile.uncounted)
        flops = f"{at_least}{{}} of the measured peak of {scaled(limits.flops_per_s, 'FLOP/s')} in {limits.dtype}"
        bandwidth = f", and {{}} of {scaled(limits.bytes_per_s, 'B/s')}"
        yield "Utilisation", _phrases(gpu, flops_share=flops, bandwidth_share=bandwidth)
    yield (
        "Host and GPU",
        _phrases(
            gpu,
            synchronizations="{} synchronisation(s), ",
            copies_to_device="{} copies to the GPU",
            copies_to_host=" and {} to the host in each step",
        ),
    )
    pool_bytes = result.memory and result.memory.graph_pool_bytes
    pools = f" ({scaled(pool_bytes, 'B')} of it for CUDA graphs)" if pool_bytes else ""
    yield (
        "GPU memory",
        _phrases(result.memory, device_peak_bytes=f"{{}} allocated{pools}", device_reserved_bytes=", {} reserved"),
    )
    power = _phrases(
        gpu,
        power_w="{}",
        power_limit_w=" of at most {}",
        energy_per_step_j="; {} per step",
        energy_per_sample_j=", {} per sample",
    )
    yield "Power", f"not measured: {gpu.no_power}" if gpu.power_w is None else power
    yield (
        "Clocks",
        _phrases(gpu, sm_clock_mhz="SM {}", lowest_sm_clock_mhz=" (lowest {})", memory_clock_mhz=", memory {}"),
    )
    yield "Temperature", _phrases(gpu, temperature_c="at most {}")
    if gpu.throttled_by is not None:
        causes = f"in {{}} of the readings, by {' and '.join(gpu.throttled_by)}"
        yield "Throttled", _phrases(gpu, throttled_share=causes if gpu.throttled_by else "no")


def gpu_facts(result: Result) -> dict[str, str]:
    """Labels, and their texts."""
    return {label: text for label, text in _facts(result, result.gpu) if text} if result.gpu else {}


def _label(change: GpuChange, quote: Callable[[str], str]) -> str:
    place = "" if change.layer is None else f" in {quote(change.layer)}" if change.layer else " in the model's own code"
    return METRICS[change.name][0] + place


def _known(comparison: Comparison) -> list[GpuChange]:
    """A later release may store other metrics."""
    known = (change for change in comparison.gpu if change.name in METRICS)
    return sorted(known, key=lambda change: (change.layer is not None, list(METRICS).index(change.name)))


def changes_grid(comparison: Comparison) -> Grid:
    old, new = ("A", "B") if comparison.pairs else ("Old", "New")
    return Grid.of(
        {
            "GPU": words(_label(change, str)),
            old: Cell(shown(change.name, change.old), change.old),
            new: Cell(shown(change.name, change.new), change.new),
        }
        for change in _known(comparison)
    )


def change_lines(comparison: Comparison, quote: Callable[[str], str]) -> Iterator[str]:
    """A count is exact, so any change in it is mentioned. The other metrics vary, and only explain a verdict."""
    for change in _known(comparison):
        if change.old is None or change.new is None:
            continue
        if change.name in COUNTS:
            notable = round(change.old) != round(change.new)
        else:
            notable = comparison.verdict in ("slower", "faster") and abs(change.new - change.old) > NOTABLE * change.old
        if notable:
            yield f"{_label(change, quote)}: {shown(change.name, change.old)} → {shown(change.name, change.new)}"
