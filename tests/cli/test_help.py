import pytest

from benchsuite.cli import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    printed = capsys.readouterr().out
    assert printed.startswith("usage: ") and "%%" not in printed and "%(" not in printed


def test_the_first_help_lists_the_commands(cli):
    assert [line.split()[0] for line in cli("--help").splitlines()[2:]] == list(COMMANDS)
