"""tfprof's `Profiler`, `profile` and `advise`."""

from collections.abc import Mapping
from typing import Any

import msgspec
from torch import nn

from benchsuite.compat.tfprof import _members, _views
from benchsuite.compat.tfprof._accounting import Accountant
from benchsuite.compat.tfprof._checkers import CHECKERS
from benchsuite.compat.tfprof._options import Options, ProfileOptionBuilder, meaningful_choice
from benchsuite.compat.tfprof._output import deliver, record_of
from benchsuite.compat.tfprof._records import AdviceProto, Checker, GraphNodeProto, MultiGraphNodeProto, OpLogProto
from benchsuite.errors import UsageError
from benchsuite.profiler.finished import Profile
from benchsuite.profiler.query.options import choice
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.units import printable

_Options = Mapping[str, Any]
_RUN_META_HINT = "Pass benchsuite.profile(model, step, operators=True, stacks=True, flow=True) as run_meta."


def record_for(model: nn.Module, run_meta: Profile) -> ProfileRecord:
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
        record_for(self._model, run_meta)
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
        top = _views.graph(members, records) if view == "graph" else getattr(_views, view)(members)
        accountant = Accountant(top, options)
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
            prefix = f"step {number}: " * (len(self._steps) > 1)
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
