"""tfprof's `Profiler`, `profile`, `advise` with its three checkers, and `write_op_log`."""

import inspect
import linecache
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
from torch import nn

from benchsuite.compat.tfprof import _members
from benchsuite.compat.tfprof._options import Options, ProfileOptionBuilder, meaningful_choice
from benchsuite.compat.tfprof._output import Accountant, deliver, record_of
from benchsuite.compat.tfprof._records import (
    AdviceProto,
    Checker,
    CodeDef,
    CodeTrace,
    GraphNodeProto,
    MultiGraphNodeProto,
    OpLogEntry,
    OpLogProto,
)
from benchsuite.errors import UsageError
from benchsuite.masking import masked_source
from benchsuite.profiler.advice import diagnoses
from benchsuite.profiler.advice.findings import MAX_EVIDENCE, ProfiledRun, measured
from benchsuite.profiler.finished import Profile
from benchsuite.profiler.query.options import View, choice
from benchsuite.profiler.render.nodes import ROOT, name_of
from benchsuite.results.atomic import write_output
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.units import printable

_Options = Mapping[str, Any]
_RUN_META_HINT = "Pass benchsuite.profile(model, step, operators=True, stacks=True, flow=True) as run_meta."
LOW_UTILIZATION = 0.5
_OPERATION_CHECKS = (
    diagnoses.layout_conversions,
    diagnoses.unfused_attention,
    diagnoses.host_synchronisation,
    diagnoses.gradients_in_eval,
)
_EXPENSIVE: dict[str, tuple[View, str]] = {
    "operation type": ("operator", "total_ms"),
    "scope": ("tree", "self_ms"),
    "code line": ("line", "total_ms"),
}


def _record_for(model: nn.Module, run_meta: Profile) -> ProfileRecord:
    if not isinstance(run_meta, Profile):
        raise UsageError(f"run_meta is a {type(run_meta).__name__}. {_RUN_META_HINT}")
    modules = [(path, type(module).__name__) for path, module in _members.named_layers(model)]
    count = sum(member.metrics["parameters"] or 0 for member in _members.parameters(model))
    layers = run_meta._record.layers
    if ([(layer.path, layer.type) for layer in layers], layers[0].params) != (modules, count):
        raise UsageError("run_meta is the profile of a different model: the modules do not match.")
    return run_meta._record


class Profiler:
    """Holds a model's profiles, each as one step."""

    def __init__(self, model: nn.Module, op_log: OpLogProto | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the graph is a torch.nn.Module here, not {type(model).__name__}")
        self._model, self._op_log = model, OpLogProto() if op_log is None else op_log
        _members.check_log(self._op_log, model)
        self._steps: dict[int, Profile] = {}

    def add_step(self, step: int, run_meta: Profile) -> None:
        _record_for(self._model, run_meta)
        if not isinstance(step, int) or step < 0 or step in self._steps:
            raise UsageError(f"step must be an integer of at least 0 that has not been added yet, not {step!r}.")
        self._steps[step] = run_meta

    def _records(self, step: int) -> list[ProfileRecord]:
        if step != -1 and step not in self._steps:
            raise UsageError(f"Step {step} was not added. The choices are: {[*sorted(self._steps), -1]}.")
        return [profile._record for number, profile in self._steps.items() if step in (number, -1)]

    def _view(self, view: str, given: _Options) -> Any:
        options = Options.of(given)
        records, grouped = self._records(options.step), view in ("op", "code")
        if not records and view != "scope":
            raise UsageError(f"The {view} view needs a run. {_RUN_META_HINT}")
        steps = [_members.operators(r, by_stack=view == "code") if grouped else _members.modules(r) for r in records]
        members = _members.mean(list(map(list, steps))) if records else _members.bare_modules(self._model)
        members = _members.with_log([*members, *_members.parameters(self._model)], self._op_log)
        accountant = Accountant(_members.tree_of(view, members, records), options)
        accountant.check_measured(
            f"{_RUN_META_HINT} Accelerator metrics need CUDA.",
            [name for r in records for name in r.layers[0].uncounted or ()],
        )
        shown = accountant.shown(flat=view == "op")
        deliver(shown, options, view)
        return record_of(shown, grouped=grouped)

    def profile_name_scope(self, options: _Options) -> GraphNodeProto:
        """The tree of modules and their parameters."""
        node: GraphNodeProto = self._view("scope", options)
        return node

    def profile_graph(self, options: _Options) -> GraphNodeProto:
        """Data flow: a node's children are its inputs."""
        node: GraphNodeProto = self._view("graph", options)
        return node

    def profile_operations(self, options: _Options) -> MultiGraphNodeProto:
        """One node for each operator type, directly under the root."""
        node: MultiGraphNodeProto = self._view("op", options)
        return node

    def profile_python(self, options: _Options) -> MultiGraphNodeProto:
        """The tree of the Python lines that called the operators."""
        node: MultiGraphNodeProto = self._view("code", options)
        return node

    def _reports(self, checker: str) -> list[str]:
        reports = [] if self._steps else [f"Not checked. {_RUN_META_HINT}"]
        for number, run_meta in sorted(self._steps.items()):
            prefix = f"step {number}: " if len(self._steps) > 1 else ""
            try:
                reports += (prefix + report for report in CHECKERS[checker](run_meta) if report)
            except UsageError as error:
                reports.append(f"{prefix}Not checked. {error}")
        return reports

    def advise(self, options: _Options | None = None) -> AdviceProto:
        """Run the checkers and print their reports. `options` maps checker names to empty dicts (default: all)."""
        chosen: _Options = {name: {} for name in CHECKERS} if options is None else options
        for name, settings in chosen.items():
            meaningful_choice("checker", name, CHECKERS)
            if settings:
                raise UsageError(f"{name} takes no settings, but was given {settings!r}.")
        advice = AdviceProto(checkers={name: Checker(reports=self._reports(name)) for name in chosen})
        for name, checker in advice.checkers.items():
            print(f"{name}:", *map(printable, "\n".join(checker.reports).splitlines()), "", sep="\n")
        return advice

    def serialize_to_string(self) -> bytes:
        """JSON, with each step's profile under `steps`, and `op_log`."""
        steps = {number: profile._record for number, profile in self._steps.items()}
        return msgspec.json.encode({"steps": steps, "op_log": self._op_log})


def _of_one_run(model: nn.Module, run_meta: Profile | None, op_log: OpLogProto | None) -> Profiler:
    profiler = Profiler(model, op_log)
    if run_meta is not None:
        profiler.add_step(0, run_meta)
    return profiler


def profile(
    model: nn.Module,
    run_meta: Profile | None = None,
    op_log: OpLogProto | None = None,
    cmd: str = "scope",
    options: _Options | None = None,
) -> GraphNodeProto | MultiGraphNodeProto:
    """Report one view. The default counts the trainable parameters, and needs no `run_meta`."""
    choice("view", cmd, ("scope", "graph", "op", "code"))
    options = ProfileOptionBuilder.trainable_variables_parameter() if options is None else options
    node: GraphNodeProto | MultiGraphNodeProto = _of_one_run(model, run_meta, op_log)._view(cmd, options)
    return node


def advise(model: nn.Module, run_meta: Profile | None = None, options: _Options | None = None) -> AdviceProto:
    """Runs the checkers, and prints their reports."""
    return _of_one_run(model, run_meta, None).advise(options)


def _utilization(profile: Profile) -> Iterator[str]:
    record = profile._record
    if record.device != "cpu":
        busy_ms = measured(record.device_busy_ms)
        share = min(busy_ms / (record.clean_step_ms or record.step_ms), 1.0)
        yield f"device: {record.device} {'low ' if share < LOW_UTILIZATION else ''}utilization: {share:.2f}"


def _expensive(profile: Profile) -> Iterator[str]:
    for what, (view, column) in _EXPENSIVE.items():
        try:
            rows = profile.query(view, within=".*", order_by=column, top=MAX_EVIDENCE, columns=[column]).rows
        except UsageError as error:
            yield f"Not checked: {what}s. {error}"
        else:
            ranked = enumerate(sorted((row for row in rows if row[column]), key=lambda row: -row[column]), 1)
            yield "\n".join(f"top {rank} {what}: {row['name']}, {row[column]:,.3f} ms" for rank, row in ranked)


def _operation_findings(profile: Profile) -> Iterator[str]:
    """Unlike `Profile.advise`, this also reports what costs little."""
    run, skipped = ProfiledRun(profile._record), dict[str, None]()
    for check in _OPERATION_CHECKS:
        try:
            if found := check(run):
                yield "\n".join([f"{found.finding.title}. {found.finding.remedy}", *found.finding.evidence])
        except UsageError as error:
            skipped[f"Some checks were skipped. {error}"] = None
    yield from skipped


CHECKERS: dict[str, Callable[[Profile], Iterator[str]]] = {
    "AcceleratorUtilizationChecker": _utilization,
    "ExpensiveOperationChecker": _expensive,
    "OperationChecker": _operation_findings,
}


def _code(model: nn.Module, record: ProfileRecord | None) -> dict[str, CodeDef]:
    """For each module, the stack of its first operator if it was recorded, or else the definition of its forward."""
    code = {}
    for path, module in _members.named_layers(model):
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
    record = None if run_meta is None else _record_for(model, run_meta)
    modules = _members.modules(record) if record else _members.bare_modules(model)
    code = _code(model, record) if add_trace else {}
    code |= {entry.name: entry.code_def for entry in op_log.log_entries if entry.code_def}
    entries = [
        OpLogEntry(name=m.name, float_ops=m.metrics.get("float_ops"), types=list(m.types), code_def=code.get(m.name))
        for m in _members.with_log([*modules, *_members.parameters(model)], op_log)
    ]
    Path(log_dir).mkdir(parents=True, exist_ok=True)
    write_output(Path(log_dir, "tfprof_log"), OpLogProto(log_entries=entries).to_json().encode())
