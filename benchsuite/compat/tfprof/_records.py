"""tfprof's protocol buffers, as records that go to and from JSON. A metric that was not measured is None."""

from typing import Any, Self

import msgspec
from msgspec import Struct, field

from benchsuite.errors import UsageError

METRICS = (
    *("run_count", "exec_micros", "cpu_exec_micros", "accelerator_exec_micros"),
    *("requested_bytes", "peak_bytes", "residual_bytes", "output_bytes", "parameters", "float_ops"),
)
_Value = int | float | None


class _Record(Struct, kw_only=True, forbid_unknown_fields=True):
    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise UsageError(f"This JSON is not a valid {cls.__name__}: {error}") from None


class _Node(_Record, kw_only=True):
    name: str = ""
    run_count: _Value = None
    exec_micros: _Value = None
    cpu_exec_micros: _Value = None
    accelerator_exec_micros: _Value = None
    requested_bytes: _Value = None
    peak_bytes: _Value = None
    residual_bytes: _Value = None
    output_bytes: _Value = None
    parameters: _Value = None
    float_ops: _Value = None
    total_run_count: _Value = None
    total_exec_micros: _Value = None
    total_cpu_exec_micros: _Value = None
    total_accelerator_exec_micros: _Value = None
    total_requested_bytes: _Value = None
    total_peak_bytes: _Value = None
    total_residual_bytes: _Value = None
    total_output_bytes: _Value = None
    total_parameters: _Value = None
    total_float_ops: _Value = None
    devices: list[str] = field(default_factory=list)
    input_shapes: list[list[int]] | None = None


class GraphNodeProto(_Node, kw_only=True):
    """A module or a parameter. In `graph_nodes`, it is an operator of a module."""

    children: list["GraphNodeProto"] = field(default_factory=list)


class MultiGraphNodeProto(_Node, kw_only=True):
    """An operator type or a Python line."""

    graph_nodes: list[GraphNodeProto] = field(default_factory=list)
    children: list["MultiGraphNodeProto"] = field(default_factory=list)


class Checker(_Record, kw_only=True):
    reports: list[str] = field(default_factory=list)


class AdviceProto(_Record, kw_only=True):
    checkers: dict[str, Checker] = field(default_factory=dict)


class CodeTrace(_Record, kw_only=True):
    file: str
    lineno: int
    function: str
    line: str


class CodeDef(_Record, kw_only=True):
    traces: list[CodeTrace] = field(default_factory=list)


class OpLogEntry(_Record, kw_only=True):
    name: str = ""
    float_ops: int | None = None
    types: list[str] = field(default_factory=list)
    code_def: CodeDef | None = None


class _Entries(list[OpLogEntry]):
    def add(self, **values: Any) -> OpLogEntry:
        """Append a new entry and return it, like a repeated field of a protocol buffer."""
        self.append(OpLogEntry(**values))
        return self[-1]


class OpLogProto(_Record, kw_only=True):
    """`log_entries` may be given as dicts, or grown with `log_entries.add()`."""

    log_entries: list[OpLogEntry] = field(default_factory=list)

    def __post_init__(self) -> None:
        try:
            self.log_entries = _Entries(msgspec.convert(list(self.log_entries), list[OpLogEntry]))
        except msgspec.ValidationError as error:
            raise UsageError(f"A log entry can have name, float_ops, types and code_def: {error}") from None
