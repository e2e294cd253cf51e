"""The options of a query, and the columns of each view."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Literal, get_args

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.results.profile import Layer

View = Literal["tree", "type", "operator", "line", "stack", "flow"]
NESTED_VIEWS = ("tree", "stack")

_TIMES = ("calls", "forward_ms", "backward_ms", "total_ms", "host_ms", "share")
_OF_LAYERS = (*_TIMES, "flops", "params", "peak_bytes", "saved_bytes")
_OF_OPERATORS = (*_TIMES, "flops", "peak_bytes")
DEFAULT_COLUMNS: dict[View, tuple[str, ...]] = {
    "tree": ("type", "repeats", *_OF_LAYERS),
    "type": ("layers", *_OF_LAYERS),
    "operator": ("layers", *_OF_OPERATORS),
    "line": (*_OF_OPERATORS, "code"),
    "stack": (*_OF_OPERATORS, "code"),
    "flow": ("type", "total_ms", "host_ms", "share", "flops", "inputs"),
}
_LAYER_FIELDS = [field.name for field in fields(Layer) if field.name not in ("path", "operators")]
_MORE_COLUMNS: dict[View, Sequence[str]] = {
    "tree": ("self_ms", *_LAYER_FIELDS),
    "type": ("allocated_bytes",),
    "operator": ("allocated_bytes", "kernels"),
    "line": ("allocated_bytes", "layers", "operators", "file"),
    "stack": ("allocated_bytes", "layers", "operators", "file", "self_ms"),
    "flow": (*_OF_LAYERS, "allocated_bytes", "layers"),
}
COLUMNS = {view: tuple(dict.fromkeys([*usual, *_MORE_COLUMNS[view]])) for view, usual in DEFAULT_COLUMNS.items()}
# The column that each `min_` option applies to.
MINIMUMS = {"min_ms": "total_ms", "min_bytes": "peak_bytes", "min_flops": "flops", "min_params": "params"}


def choice(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise UsageError(f"{value!r} is not a valid {what}.{hint} The choices are: {', '.join(choices)}.")


def some_of(names: Iterable[str], shown: int = 20) -> str:
    names = list(dict.fromkeys(names))
    rest = f", and {len(names) - shown:,} more" if len(names) > shown else ""
    return f" The names are: {', '.join(names[:shown])}{rest}." if names else ""


def pattern(what: str, regex: str, names: Iterable[str] = ()) -> re.Pattern[str]:
    """Compile a regex. If it is invalid, the error lists `names`."""
    try:
        return re.compile(regex)
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{what} {regex!r} is not a valid regular expression: {error}. It must match a whole name:"
            f" `.*` stands for any text, and `\\(` for a bracket.{some_of(names)}"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Query:
    """`VIEWS` in settings/table.py describes each option."""

    view: View = "tree"
    depth: int | None = None
    name: str | None = None
    hide: str | None = None
    type: str | None = None
    within: str | None = None
    min_ms: float | None = None
    min_bytes: float | None = None
    min_flops: float | None = None
    min_params: float | None = None
    order_by: str | None = None
    top: int | None = None
    columns: Sequence[str] | None = None
    step: int | None = None
    fold: bool = False

    def __post_init__(self) -> None:
        choice("view", self.view, get_args(View))
        if isinstance(self.columns, str):
            object.__setattr__(self, "columns", [column.strip() for column in self.columns.split(",")])
        for column in self.named_columns:
            choice(f"column of the {self.view} view", column, ["name", *COLUMNS[self.view]])
        for option, least in (("depth", 0), ("top", 1), ("step", 1)):
            value = getattr(self, option)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise UsageError(f"{option} must be an integer of at least {least}, not {value!r}.")
        for column, value in self.minimums.items():
            if not (isinstance(value, int | float) and value >= 0):
                raise UsageError(f"The minimum for {column} must be a number of at least 0, not {value!r}.")
        if self.depth is not None and self.view not in (*NESTED_VIEWS, "flow"):
            raise UsageError(f"The {self.view} view has no depth. Use top, or the tree, stack or flow view.")
        if self.fold and self.view != "tree":
            raise UsageError(f"Only the tree view can be folded, not the {self.view} view.")

    @property
    def minimums(self) -> dict[str, float]:
        return {column: getattr(self, name) for name, column in MINIMUMS.items() if getattr(self, name) is not None}

    @property
    def named_columns(self) -> list[str]:
        return [*(self.columns or ()), *self.minimums, *filter(None, [self.order_by])]

    @property
    def regexes(self) -> dict[str, str]:
        given = {option: getattr(self, option) for option in ("name", "hide", "type", "within")}
        return {option: regex for option, regex in given.items() if regex is not None}
