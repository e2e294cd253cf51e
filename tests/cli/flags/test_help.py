import re
import shlex

import pytest
from commands import parser_of

from benchsuite.cli import COMMANDS, main


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def printed(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return capsys.readouterr().out

    return printed


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_60_lines_and_starts_with_examples_that_parse(command, help_of):
    printed = help_of(command, "--help")
    heading, *examples = printed.partition("\n\n")[0].splitlines()
    assert (heading, len(printed.splitlines()) <= 60, bool(examples)) == ("Examples:", True, True)
    assert not re.search(r"%%|%\(|[{}]|default: \)", printed)
    for example in examples:
        program, named, *arguments = shlex.split(example)
        assert (program, named) == ("benchsuite", command)
        assert parser_of(command).read(arguments) is not None


@pytest.mark.parametrize("command", COMMANDS)
def test_help_all_has_every_flag(command, help_of):
    short, whole = (set(re.findall(r"--?\w[\w-]*", help_of(command, flag))) for flag in ("--help", "--help-all"))
    flags = set(parser_of(command).flags) - {"-h", "--help", "--help-all"}
    assert flags <= whole
    assert flags <= short or "--help-all" in short


def test_the_first_help_lists_the_commands(cli):
    assert [line.split()[0] for line in cli("--help").rpartition("\n\n")[2].splitlines()] == list(COMMANDS)
