import subprocess
import time

import pytest

from benchsuite.cli import main

SPEED = 5


@pytest.fixture
def command(shell, cli, capsys):
    """Like `shell`, but in this process and on a faster clock, which shortens the polls and the monitor's patience.

    Slurm and its jobs are real. `cli` sets the working folder, and keeps the signal handlers as they are.
    """

    def run(*arguments, expect=0, **env):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (shell.env | env).items():
                patch.setenv(name, value)
            for name in ("time", "monotonic"):
                patch.setattr(time, name, _faster(getattr(time, name)))
            sleep = time.sleep
            patch.setattr(time, "sleep", lambda seconds: sleep(seconds / SPEED))
            status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert status == expect, out + err
        return subprocess.CompletedProcess(arguments, status, out, err)

    return run


def _faster(clock):
    start = clock()
    return lambda: start + SPEED * (clock() - start)
