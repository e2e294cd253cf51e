"""The table of metrics. A row here puts a metric into the terminal, the page, the CSV and comparisons."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from benchsuite.results.result import Result
from benchsuite.results.units import MISSING, scaled

# Each unit, and how a value in it is printed.
UNITS: dict[str, Callable[[float], str]] = {
    "ms": "{:,.3f} ms".format,
    "share": "{:.1%}".format,
    "count": "{:,g}".format,
    "bytes": lambda size: scaled(size, "B"),
    "tokens/s": "{:,.2f} tokens/s".format,
    "W": "{:.0f} W".format,
    "J": lambda joules: scaled(joules, "J") if joules >= 1 else f"{1000 * joules:.3g} mJ",
    "MHz": "{:,.0f} MHz".format,
    "°C": "{:.0f} °C".format,
}


@dataclass(frozen=True)
class Metric:
    """The field `name` of the record `result.<record>`."""

    record: Literal["timing", "memory", "gpu"]
    name: str
    label: str
    unit: str
    better: Literal["lower", "higher"] | None = None
    # Where a run's report shows it, as "label of the line: phrase". By default it has a line of its own.
    line: str | None = "{label}: {value}"
    # How to combine the workers' values, if each worker measures it.
    combine: Callable[[list[float]], float] | None = None
    # Whether comparisons list its old and new value.
    compared: bool = True

    def of(self, result: Result) -> float | None:
        return getattr(getattr(result, self.record), self.name, None)

    def text(self, value: float | None) -> str:
        return MISSING if value is None else UNITS[self.unit](value)

    @property
    def column(self) -> str:
        """Its name in a CSV file."""
        return f"gpu_{self.name}" if self.record == "gpu" else self.name


# CSV files have their columns in this order, so a new row goes at the end.
# fmt: off
_ROWS = (
    Metric("timing", "median_ms", "Median step", "ms", "lower", None, median, compared=False),
    Metric("timing", "device_median_ms", "GPU time", "ms", "lower", None, median, compared=False),
    Metric("timing", "build_ms", "Time to build", "ms", "lower", None, median, compared=False),
    Metric("timing", "system_ms", "System time", "ms", "lower", None, fmean, compared=False),
    Metric("memory", "cpu_peak_bytes", "Resident memory", "bytes", "lower", None, max, compared=False),
    Metric("gpu", "busy_share", "GPU busy share", "share", "higher", "GPU busy: {value} of the step"),
    Metric("gpu", "busy_ms", "GPU busy time", "ms", "lower", "GPU busy: kernels run for {value}"),
    Metric("gpu", "flops_share", "Share of peak FLOP/s", "share", "higher", "Utilisation: {value} of {peak_flops}"),
    Metric("gpu", "bandwidth_share", "Share of peak bandwidth", "share", "higher", "Utilisation: {value} of {peak_bw}"),
    Metric("gpu", "synchronizations", "Synchronisations", "count", "lower", "Per step: {value} synchronisation(s)"),
    Metric("gpu", "copies_to_device", "Copies to the GPU", "count", "lower", "Per step: {value} copies to the GPU"),
    Metric("gpu", "copies_to_host", "Copies to the host", "count", "lower", "Per step: {value} copies to the host"),
    Metric("memory", "device_peak_bytes", "Allocated memory", "bytes", "lower", "GPU memory: {value} allocated", max),
    Metric("memory", "graph_pool_bytes", "Graph pools", "bytes", "lower", "GPU memory: {value} of it in graphs", max),
    Metric("memory", "device_reserved_bytes", "Reserved memory", "bytes", "lower", "GPU memory: {value} reserved", max),
    Metric("gpu", "power_w", "Power", "W"),
    Metric("gpu", "power_limit_w", "Power limit", "W", None, "Power: limit {value}"),
    Metric("gpu", "energy_per_step_j", "Energy per step", "J", "lower", "Energy: {value} per step"),
    Metric("gpu", "energy_per_sample_j", "Energy per sample", "J", "lower", "Energy: {value} per sample"),
    Metric("gpu", "sm_clock_mhz", "SM clock", "MHz", "higher", "Clocks: SM {value}"),
    Metric("gpu", "lowest_sm_clock_mhz", "Lowest SM clock", "MHz", "higher", "Clocks: lowest {value}"),
    Metric("gpu", "memory_clock_mhz", "Memory clock", "MHz", "higher", "Clocks: memory {value}"),
    Metric("gpu", "temperature_c", "Highest temperature", "°C", "lower", "Temperature: at most {value}"),
    Metric("gpu", "throttled_share", "Throttled", "share", "lower", "Throttled: in {value} of the readings{causes}"),
    Metric("timing", "first_token_ms", "First token", "ms", "lower", "{label}: after {value}", median, False),
    Metric("timing", "later_tokens_per_s", "Later tokens", "tokens/s", "higher", "First token: then {value}", median,
           False),
    Metric("timing", "later_token_ms", "Time per later token", "ms", "lower", "First token: {value} for each", median,
           False),
    Metric("timing", "prompt_tokens", "Prompt tokens", "count", None, "Tokens: {value} in the prompt", max, False),
    Metric("timing", "new_tokens", "New tokens", "count", None, "Tokens: {value} new", max, False),
    *(Metric("timing", f"{name}_ms", name, "ms", "lower", "Latency: {label} {value}", compared=False)
      for name in ("p50", "p90", "p99")),
    Metric("timing", "step_ms", "Time of a step", "ms", "lower", None, compared=False),
    Metric("timing", "page_faults", "Page faults", "count", "lower", None, fmean, compared=False),
)
# fmt: on
METRICS = {metric.name: metric for metric in _ROWS}
# Comparisons use this metric only for single layers.
IDLE_TIME = Metric("gpu", "idle_ms", "GPU idle time", "ms", "lower")
