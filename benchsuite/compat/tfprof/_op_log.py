"""Writes the log of each node's types, FLOPs and code."""

import inspect
import linecache
from os import PathLike
from pathlib import Path

from torch import nn

from benchsuite.compat.tfprof import _members
from benchsuite.compat.tfprof._api import record_for
from benchsuite.compat.tfprof._members import named_layers
from benchsuite.compat.tfprof._records import CodeDef, CodeTrace, OpLogEntry, OpLogProto
from benchsuite.masking import masked_source
from benchsuite.profiler.finished import Profile
from benchsuite.profiler.render.nodes import ROOT, name_of
from benchsuite.results.atomic import write_output
from benchsuite.results.profile import ProfileRecord


def _code(model: nn.Module, record: ProfileRecord | None) -> dict[str, CodeDef]:
    """For each module, the stack of its first operator if it was recorded, or else the definition of its forward."""
    code = {}
    for path, module in named_layers(model):
        forward = inspect.getattr_static(type(module), "forward")
        if source := getattr(inspect.unwrap(forward) if inspect.isfunction(forward) else None, "__code__", None):
            file, number = source.co_filename, source.co_firstlineno
            line = masked_source(linecache.getline(file, number).strip())
            code[path or ROOT] = CodeDef(
                traces=[CodeTrace(file=file, lineno=number, function=source.co_name, line=line)]
            )
    if record and record.sites and record.frames:
        for site in reversed(record.sites):
            if isinstance(site.owner, int) and site.phase == "forward":
                frames = (record.frames[number] for number in site.stack)
                traces = [CodeTrace(file=f.file, lineno=f.line, function=f.function, line=f.text) for f in frames]
                code[name_of(record.layers[site.owner])] = CodeDef(traces=traces)
    return code


def write_op_log(
    model: nn.Module,
    log_dir: str | PathLike[str],
    op_log: OpLogProto | None = None,
    run_meta: Profile | None = None,
    add_trace: bool = True,
) -> None:
    """Writes `log_dir/tfprof_log`, an OpLogProto in JSON. FLOPs come from `run_meta`, or from `op_log`."""
    op_log = OpLogProto() if op_log is None else op_log
    _members.check_log(op_log, model)
    record = None if run_meta is None else record_for(model, run_meta)
    modules = _members.modules(record) if record else _members.bare_modules(model)
    code = _code(model, record) if add_trace else {}
    code |= {entry.name: entry.code_def for entry in op_log.log_entries if entry.code_def}
    entries = [
        OpLogEntry(name=m.name, float_ops=m.metrics.get("float_ops"), types=list(m.types), code_def=code.get(m.name))
        for m in _members.with_log([*modules, *_members.parameters(model)], op_log)
    ]
    Path(log_dir).mkdir(parents=True, exist_ok=True)
    write_output(Path(log_dir, "tfprof_log"), OpLogProto(log_entries=entries).to_json().encode())
