"""The description of one flag."""

from argparse import BooleanOptionalAction
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, Self

# A flag with no value, and one that also has a --no- form.
SWITCH, ON_OFF = "store_true", BooleanOptionalAction
# The values that were given, by the names of their settings.
Settings = dict[str, Any]
# What comparisons do if two runs differ in a setting. "work": the runs are not compared. "speed": they are compared,
# but a history and a baseline treat them as separate series. "listed": the difference is only shown.
Role = Literal["work", "speed", "listed"]


@dataclass(frozen=True)
class Setting:
    """`flags` looks like "-d --device", or names a positional argument. Each long flag is also a TOML key."""

    flags: str
    help: str
    # The placeholder for its value in the help, and the function that reads the value.
    metavar: str | None = None
    parse: Callable[[str], Any] | None = None
    _: KW_ONLY
    # As in argparse.
    action: Any = None
    nargs: str | None = None
    dest: str | None = None
    # Whether --help shows it. --help-all shows every flag.
    common: bool = False
    role: Role | None = None
    # The values that it gives to other settings.
    implies: Mapping[str, object] = field(default_factory=dict)
    # If its value is a path: the words that are not paths. In a TOML file, a path is relative to that file.
    path_unless: tuple[str, ...] | None = None
    in_files: bool = True
    # Whether its values are NAME=VALUE pairs. Pairs from several files and flags are merged.
    pairs: bool = False

    @property
    def long_flags(self) -> list[str]:
        return [flag for flag in self.flags.split() if flag.startswith("--")]

    @property
    def flag(self) -> str:
        return (self.long_flags or [self.flags])[0]

    @property
    def name(self) -> str:
        """Its key in `Settings`, and its field in `RunSpec` or `SlurmOptions` if it has one."""
        return self.dest or self.flag.removeprefix("--").replace("-", "_")

    def but(self, help: str | None = None, **changes: Any) -> Self:
        """The same flag for another command."""
        return replace(self, help=help or self.help, **changes)
