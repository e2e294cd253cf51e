"""The parser of every command. It is built from rows of `Setting`."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from benchsuite.cli import COMMANDS
from benchsuite.cli.flags.paths import refuse_to_replace_inputs
from benchsuite.errors import UsageError, did_you_mean
from benchsuite.masking import LEFT_OUT, remember_arguments
from benchsuite.results.spec import RunSpec
from benchsuite.settings.table import Setting, Settings

HELP_COLUMN = 27


class Parser(argparse.ArgumentParser):
    """`examples` has one command on each line, without the program's name. `groups` are sections of the help."""

    def __init__(self, command: str, usage: str, examples: str, groups: Mapping[str, Iterable[Setting]]) -> None:
        super().__init__(
            prog=f"benchsuite {command}",
            usage=f"%(prog)s {usage}",
            description=f"{COMMANDS[command][0].upper()}{COMMANDS[command][1:]}.",
            formatter_class=partial(argparse.HelpFormatter, max_help_position=HELP_COLUMN),
            argument_default=argparse.SUPPRESS,  # A flag that is not given is absent, so that a file can supply it.
            allow_abbrev=False,  # An abbreviation that works today would break when a flag is added.
            add_help=False,
        )
        self._examples = [f"  benchsuite {line.strip()}" for line in examples.strip().splitlines()]
        self._rare: list[argparse.Action] = []
        self.add_argument("-h", "--help", "--help-all", action="help", help=argparse.SUPPRESS)
        for title, settings in groups.items():
            group = self.add_argument_group(title)
            for setting in settings:
                action = group.add_argument(*setting.flags.split(), **_arguments(setting))
                self._rare += [] if setting.common else [action]

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def format_help(self) -> str:
        if self._rare:
            self.epilog = f"--help-all shows {len(self._rare)} more flag(s)."
        for action in self._rare:
            action.help = argparse.SUPPRESS
        return "\n".join(["Examples:", *self._examples, "", super().format_help()])

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def read(self, arguments: Sequence[str]) -> Settings:
        if any(LEFT_OUT in word for word in arguments):
            raise UsageError(f"{LEFT_OUT} stands for a secret that was not stored. Put the value in its place.")
        remember_arguments(arguments)
        if "--help-all" in arguments:
            self._rare.clear()
        given, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            word = unknown[0].partition("=")[0]
            raise UsageError(f"`{self.prog}` does not take {word}.{did_you_mean(word, self.flags)}")
        if "script_args" in given:  # Before Python 3.12, argparse reads the value `--` as an empty list.
            given.script_args = ["--" if word == [] else word for word in given.script_args]
        refuse_to_replace_inputs(vars(given))
        return vars(given)


def _arguments(setting: Setting) -> dict[str, Any]:
    """The keyword arguments for argparse's add_argument."""
    default = str(getattr(RunSpec, setting.name, "")).removesuffix(".0")
    arguments = {name: getattr(setting, name) for name in ("metavar", "action", "nargs", "dest")}
    arguments |= {"type": setting.parse, "help": setting.help.format(default=default).replace("%", "%%")}
    return {name: value for name, value in arguments.items() if value is not None}


def common(*settings: Setting) -> list[Setting]:
    """Mark these settings so that --help shows them."""
    return [setting.but(common=True) for setting in settings]
