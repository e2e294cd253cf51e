"""Code in a sandbox sees what it would see without one, and changes nothing."""

import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT, python_path
from sandbox.random_changes import described, make_tree

HERE = Path(__file__).parent
SEEDS = 60


@pytest.mark.parametrize("launcher", [[], [sys.executable, HERE / "old_kernel.py"]], ids=["landlock", "old kernel"])
def test_random_changes_look_real_and_leave_nothing(tmp_path, monkeypatch, launcher):
    monkeypatch.setenv("PYTHONPATH", python_path(ROOT))
    for seed in range(SEEDS):
        make_tree(tmp_path / "project" / str(seed))
    (tmp_path / "sandbox").mkdir()
    before = described(tmp_path / "project")

    def seen(*arguments):
        command = [*launcher, sys.executable, HERE / "random_changes.py", "0", str(SEEDS), *arguments]
        return subprocess.check_output(command, cwd=tmp_path / "project", text=True).splitlines()

    in_sandbox = seen(tmp_path / "sandbox")
    assert described(tmp_path / "project") == before
    for line, expected in zip(in_sandbox, seen(), strict=True):
        assert line == expected
    assert described(tmp_path / "project") != before
