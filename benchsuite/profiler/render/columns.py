"""The columns of a table of layers. The terminal, the page and queries all take their values from here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from benchsuite.document.table import EMPTY, Cell, byte_size, decimal, numeric, percent, size, words
from benchsuite.profiler.render.nodes import largest, total
from benchsuite.results.profile import Layer


@dataclass(frozen=True)
class LayerColumn:
    # Its name in a query, and its header in the terminal and on the page.
    name: str
    header: str
    cell: Callable[[Any], Cell]
    # The fields of `Layer` that make its value: with the layers that it called, and without them.
    fields: Sequence[str]
    own_fields: Sequence[str] = ()
    _: KW_ONLY
    combine: Callable[[Iterable[Any]], Any] = total
    # A sum of kernel times is not known if one layer lacks them.
    is_kernel_time: bool = False
    # Whether it leaves out the work of other threads.
    of_one_thread: bool = True
    # The page shows this below the table.
    meaning: str = ""

    def value(self, layers: Sequence[Layer]) -> Any:
        if self.is_kernel_time and any(layer.lacks_kernel_times for layer in layers):
            return None
        return self.combine(getattr(layer, name) for layer in layers for name in self.fields)

    def own_value(self, layers: Sequence[Layer]) -> Any:
        if self.is_kernel_time and any(map(_lacks_own_kernel_times, layers)):
            return None
        return self.combine(getattr(layer, name) for layer in layers for name in self.own_fields)


def _lacks_own_kernel_times(layer: Layer) -> bool:
    return layer.host_self_forward_ms is not None and layer.self_ms is None


def _common(values: Iterable[Any]) -> Any:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


# fmt: off
LAYER_COLUMNS = (
    LayerColumn("calls", "Calls", numeric, ["calls"], ["calls"], of_one_thread=False),
    LayerColumn("forward_ms", "Forward ms", decimal, ["forward_ms"], ["self_forward_ms"], is_kernel_time=True),
    LayerColumn("backward_ms", "Backward ms", decimal, ["backward_ms"], ["self_backward_ms"], is_kernel_time=True),
    LayerColumn("total_ms", "Total ms", decimal, ["total_ms"], ["self_ms"], is_kernel_time=True),
    LayerColumn("self_ms", "Own ms", decimal, ["self_ms"],
                meaning="The layer's time without the layers that it called."),
    LayerColumn("recompute_ms", "Recompute ms", decimal, ["recompute_ms"], is_kernel_time=True, of_one_thread=False),
    LayerColumn("host_ms", "Host ms", decimal,
                ["host_forward_ms", "host_backward_ms"], ["host_self_forward_ms", "host_self_backward_ms"],
                meaning="The time that the host spent in the layer, mostly to launch its kernels."),
    LayerColumn("flops", "FLOPs", size,
                ["forward_flops", "backward_flops"], ["self_forward_flops", "self_backward_flops"]),
    LayerColumn("peak_bytes", "Peak", byte_size, ["step_peak_bytes"], ["self_step_peak_bytes"], combine=largest,
                meaning="The most memory that the layer added while it ran, in forward or in backward. It includes the"
                " layers that it called, but not its weights."),
    LayerColumn("self_step_peak_bytes", "Own peak", byte_size, ["self_step_peak_bytes"], combine=largest,
                meaning="The same without the layers that it called."),
    LayerColumn("saved_bytes", "Saved", byte_size, ["saved_bytes"], ["self_saved_bytes"],
                meaning="The tensors that the layer keeps from forward until backward needs them."),
    LayerColumn("allocated_bytes", "Allocated", byte_size, ["allocated_bytes"], ["self_allocated_bytes"]),
    LayerColumn("params", "Parameters", size, ["params"], ["self_params"], of_one_thread=False),
    LayerColumn("bound", "Bound", words, ["bound"], combine=_common, of_one_thread=False,
                meaning="What limits the layer: the speed of arithmetic (compute), the speed of memory (memory), the"
                " cost of Python and of calling operators (overhead), or getting new memory (page faults)."),
)
# The headers that each format shows, in order.
TEXT_HEADERS = (
    "Layer", "Calls", "Forward ms", "Backward ms", "Recompute ms", "Total ms", "Host ms", "Share", "ms/sample", "FLOPs",
    "Peak", "Saved", "Bound",
)
PAGE_HEADERS = (
    "Layer", "Type", "Calls", "Forward ms", "Backward ms", "Total ms", "Own ms", "Share", "Recompute ms", "Host ms",
    "FLOPs", "Peak", "Own peak", "Saved", "Parameters", "Bound",
)
# fmt: on


def layer_cells(layers: Sequence[Layer], headers: Sequence[str]) -> dict[str, Cell]:
    """Make the cells of a layer, or of several siblings together. A value that leaves out some work gets a "≥"."""
    uncounted = [name for layer in layers for name in layer.uncounted or ()]
    has_other_threads = any(layer.other_threads for layer in layers)
    cells = {}
    for column in LAYER_COLUMNS:
        if column.header in headers:
            cell = column.cell(column.value(layers))
            if uncounted and column.name == "flops":
                cell = _lower_bound(cell, f"Not counted: {', '.join(uncounted)}")
            elif has_other_threads and column.of_one_thread:
                cell = _lower_bound(cell, "Leaves out other threads")
            cells[column.header] = cell
    return cells


def _lower_bound(cell: Cell, reason: str) -> Cell:
    return cell if cell is EMPTY else cell._replace(text=f"≥{cell.text}", hint=reason)


def share_cell(ms: float | None, step_ms: float) -> Cell:
    return percent(None if ms is None else ms / step_ms)
