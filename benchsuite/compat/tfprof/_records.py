"""tfprof's protocol buffers, as records that go to and from JSON. A figure that was not measured is None."""

from typing import Any, Self

import msgspec
from msgspec import Struct, field

from benchsuite.errors import UsageError

FIGURES = (
    *("run_count", "exec_micros", "cpu_exec_micros", "accelerator_exec_micros"),
    *("requested_bytes", "peak_bytes", "residual_bytes", "output_bytes", "parameters", "float_ops"),
)
_Figure = int | float | None


class _Record(Struct, kw_only=True, forbid_unknown_fields=True):
    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise UsageError(f"This is no {cls.__name__} in JSON: {error}") from None


class _Node(_Record, kw_only=True):
    name: str = ""
    run_count: _Figure = None
    exec_micros: _Figure = None
    cpu_exec_micros: _Figure = None
    accelerator_exec_micros: _Figure = None
    requested_bytes: _Figure = None
    peak_bytes: _Figure = None
    residual_bytes: _Figure = None
    output_bytes: _Figure = None
    parameters: _Figure = None
    float_ops: _Figure = None
    total_run_count: _Figure = None
    total_exec_micros: _Figure = None
    total_cpu_exec_micros: _Figure = None
    total_accelerator_exec_micros: _Figure = None
    total_requested_bytes: _Figure = None
    total_peak_bytes: _Figure = None
    total_residual_bytes: _Figure = None
    total_output_bytes: _Figure = None
    total_parameters: _Figure = None
    total_float_ops: _Figure = None
    devices: list[str] = field(default_factory=list)
    input_shapes: list[list[int]] | None = None


class GraphNodeProto(_Node, kw_only=True):
    """A module or a parameter; among `graph_nodes`, an operator in a module."""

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
        """As a protocol buffer's repeated field does."""
        self.append(OpLogEntry(**values))
        return self[-1]


class OpLogProto(_Record, kw_only=True):
    """`log_entries` may be given as dicts, or grown with `log_entries.add()`."""

    log_entries: list[OpLogEntry] = field(default_factory=list)

    def __post_init__(self) -> None:
        try:
            self.log_entries = _Entries(msgspec.convert(list(self.log_entries), list[OpLogEntry]))
        except msgspec.ValidationError as error:
            raise UsageError(f"An entry has name, float_ops, types and code_def: {error}") from None
