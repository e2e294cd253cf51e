"""Builds and validates tfprof's dict of options."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

from benchsuite.errors import UsageError
from benchsuite.profiler.query.options import choice, pattern

TRAINABLE = "_trainable_variables"
# Maps each attribute of `select` and `order_by` to its name in the records.
ATTRIBUTES = {
    **{"name": "name", "micros": "exec_micros", "cpu_micros": "cpu_exec_micros"},
    **{"accelerator_micros": "accelerator_exec_micros", "bytes": "requested_bytes"},
    **{name: name for name in ("peak_bytes", "residual_bytes", "output_bytes")},
    **{"params": "parameters", "float_ops": "float_ops", "occurrence": "occurrence"},
    **{"device": "devices", "op_types": "op_types", "input_shapes": "input_shapes"},
}
NOT_METRICS = ("name", "devices", "op_types", "input_shapes")
_MINIMUMS = {f"min_{attribute}": metric for attribute, metric in ATTRIBUTES.items() if metric not in NOT_METRICS}
_DEFAULTS: dict[str, Any] = {
    "max_depth": 100,
    **dict.fromkeys(_MINIMUMS, 0),
    "order_by": "name",
    **{f"{kind}_regexes": [".*"] for kind in ("account_type", "start_name", "show_name")},
    **{f"{kind}_regexes": [] for kind in ("trim_name", "hide_name")},
    "account_displayed_op_only": False,
    "select": ["micros"],
    "step": -1,
    "output": "stdout",
}
_WITHOUT_MEANING = {
    "tensor_value": "it reads a TensorFlow checkpoint. Use the model's state_dict()",
    "JobChecker": "it looks at the parameter servers of a TensorFlow job",
}
_Regexes = Sequence[str] | None


def meaningful_choice(what: str, value: object, choices: Iterable[str]) -> None:
    if isinstance(value, str) and value in _WITHOUT_MEANING:
        raise UsageError(f"{value} has no meaning in PyTorch: {_WITHOUT_MEANING[value]}.")
    choice(what, value, choices)


class ProfileOptionBuilder:
    """Each method sets options and returns the builder, and `build` returns their dict."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._options = deepcopy(_DEFAULTS if options is None else dict(options))

    def _with(self, **options: Any) -> Self:
        self._options |= deepcopy(options)
        return self

    def build(self) -> dict[str, Any]:
        return deepcopy(self._options)

    @staticmethod
    def _preset(**options: Any) -> dict[str, Any]:
        return ProfileOptionBuilder()._with(max_depth=10_000, account_displayed_op_only=True, **options).build()

    @staticmethod
    def trainable_variables_parameter() -> dict[str, Any]:
        return ProfileOptionBuilder._preset(account_type_regexes=[TRAINABLE], select=["params"])

    @staticmethod
    def float_operation() -> dict[str, Any]:
        return ProfileOptionBuilder._preset(min_float_ops=1, order_by="float_ops", select=["float_ops"])

    @staticmethod
    def time_and_memory(
        min_micros: float = 1,
        min_bytes: int = 1,
        min_accelerator_micros: float = 0,
        min_cpu_micros: float = 0,
        min_peak_bytes: int = 0,
        min_residual_bytes: int = 0,
        min_output_bytes: int = 0,
    ) -> dict[str, Any]:
        builder = ProfileOptionBuilder(ProfileOptionBuilder._preset(select=["micros", "bytes"]))
        builder.with_min_memory(min_bytes, min_peak_bytes, min_residual_bytes, min_output_bytes)
        return builder.with_min_execution_time(min_micros, min_accelerator_micros, min_cpu_micros).build()

    def with_max_depth(self, max_depth: int) -> Self:
        return self._with(max_depth=max_depth)

    def with_min_memory(
        self, min_bytes: int = 0, min_peak_bytes: int = 0, min_residual_bytes: int = 0, min_output_bytes: int = 0
    ) -> Self:
        self._with(min_bytes=min_bytes, min_peak_bytes=min_peak_bytes)
        return self._with(min_residual_bytes=min_residual_bytes, min_output_bytes=min_output_bytes)

    def with_min_execution_time(
        self, min_micros: float = 0, min_accelerator_micros: float = 0, min_cpu_micros: float = 0
    ) -> Self:
        self._with(min_micros=min_micros, min_cpu_micros=min_cpu_micros)
        return self._with(min_accelerator_micros=min_accelerator_micros)

    def with_min_parameters(self, min_params: int) -> Self:
        return self._with(min_params=min_params)

    def with_min_occurrence(self, min_occurrence: int) -> Self:
        return self._with(min_occurrence=min_occurrence)

    def with_min_float_operations(self, min_float_ops: int) -> Self:
        return self._with(min_float_ops=min_float_ops)

    def with_accounted_types(self, account_type_regexes: Sequence[str]) -> Self:
        return self._with(account_type_regexes=account_type_regexes)

    def with_node_names(
        self,
        start_name_regexes: _Regexes = None,
        show_name_regexes: _Regexes = None,
        hide_name_regexes: _Regexes = None,
        trim_name_regexes: _Regexes = None,
    ) -> Self:
        given = {"start": start_name_regexes, "show": show_name_regexes}
        given |= {"hide": hide_name_regexes, "trim": trim_name_regexes}
        return self._with(**{f"{kind}_name_regexes": each for kind, each in given.items() if each is not None})

    def account_displayed_op_only(self, is_true: bool) -> Self:
        return self._with(account_displayed_op_only=is_true)

    def with_empty_output(self) -> Self:
        return self._with(output="none")

    def with_stdout_output(self) -> Self:
        return self._with(output="stdout")

    def with_file_output(self, outfile: str | PathLike[str]) -> Self:
        return self._with(output=f"file:outfile={outfile}")

    def with_timeline_output(self, timeline_file: str | PathLike[str]) -> Self:
        return self._with(output=f"timeline:outfile={timeline_file}")

    def with_pprof_output(self, pprof_file: str | PathLike[str]) -> Self:
        return self._with(output=f"pprof:outfile={pprof_file}")

    def order_by(self, attribute: str) -> Self:
        return self._with(order_by=attribute)

    def select(self, attributes: Sequence[str]) -> Self:
        return self._with(select=attributes)

    def with_step(self, step: int) -> Self:
        """-1 selects the mean of all steps."""
        return self._with(step=step)


@dataclass(frozen=True)
class Options:
    """Validated options. Attributes have the names that the records use."""

    max_depth: int
    minimums: dict[str, float]
    order_by: str
    select: list[str]
    regexes: dict[str, Sequence[str]]
    displayed_only: bool
    step: int
    output: str
    outfile: str

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if not isinstance(given, Mapping):
            raise UsageError(f"options must be a dict, as ProfileOptionBuilder.build() gives, not {given!r}.")
        for key, value in given.items():
            meaningful_choice("tfprof option", key, _DEFAULTS)
            kinds: dict[type, Any] = {list: list | tuple, int: int | float, bool: int, str: str}
            if not isinstance(value, kinds[type(_DEFAULTS[key])]):
                raise UsageError(f"{key} must have the same type as {_DEFAULTS[key]!r}, not {value!r}.")
        options = _DEFAULTS | dict(given)
        for attribute in (options["order_by"], *options["select"]):
            meaningful_choice("attribute", attribute, ATTRIBUTES)
        output = re.fullmatch(r"(none|stdout):?|(file|timeline|pprof):outfile=(.+)", options["output"], re.DOTALL)
        if not output:
            raise UsageError(
                f"{options['output']!r} is not a valid output. The choices are: none, stdout, and file, timeline or"
                " pprof followed by :outfile=PATH."
            )
        return cls(
            max_depth=options["max_depth"],
            minimums={metric: options[key] for key, metric in _MINIMUMS.items() if options[key] > 0},
            order_by=ATTRIBUTES[options["order_by"]],
            select=[ATTRIBUTES[attribute] for attribute in options["select"]],
            regexes={key.partition("_")[0]: value for key, value in options.items() if key.endswith("_regexes")},
            displayed_only=bool(options["account_displayed_op_only"]),
            step=options["step"],
            output=output[1] or output[2],
            outfile=output[3] or "",
        )

    def matching(self, kind: str, names: Sequence[str]) -> set[str]:
        """The names that fully match a regex of this kind."""
        patterns = [pattern(f"The {kind} regex", regex, names) for regex in self.regexes[kind]]
        return {name for name in names if any(each.fullmatch(name) for each in patterns)}
