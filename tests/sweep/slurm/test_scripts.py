"""Runs the batch script in bash, with `echo` in Python's place."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from reported import make_plan

from benchsuite.results.spec import RunSpec
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Axes, SlurmOptions
from benchsuite.sweep.slurm import scripts

PLAN = make_plan(Axes(models=["resnet18"]), RunSpec(model=""))


@pytest.fixture
def job(tmp_path, monkeypatch):
    def run(*setup):
        folder = SweepFolder(tmp_path)
        folder.plan = replace(PLAN, slurm=SlurmOptions(setup=list(setup)))
        folder.slurm.mkdir()
        monkeypatch.setattr(sys, "executable", shutil.which("echo"))
        scripts.write(folder, unattended=False)
        (tmp_path / "tolerant.sh").write_text("false\nmodule() { false; true; }\n")
        command = ["bash", scripts.job_path(folder), "-m", "submitit"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)

    return run


@pytest.mark.parametrize(
    "setup",
    [
        "false\ntrue",
        "false; true",
        "true\nno-such-program\ntrue",
        "false && true",
        "if true; then\nfalse\ntrue\nfi",
        "echo '",
    ],
)
def test_a_failing_line_ends_the_job(job, setup):
    done = job(setup, "true")
    assert (done.returncode, b"a --setup line failed" in done.stdout, b"submitit" in done.stdout) == (1, True, False)


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "# a comment",
        "false || true",
        ". ./tolerant.sh\nmodule load",
        "test $# = 0",
        "set -eu",
        "cat <<X\n{a}\nX",
        "set -- 5",
    ],
)
def test_the_job_runs_python_with_its_arguments_after_lines_that_succeed(job, setup):
    done = job(setup)
    assert (done.returncode, done.stdout.split()[-1]) == (0, b"submitit")


def test_bytes_that_are_not_utf_8_reach_the_shell(job):
    assert b"caf\xe9\n" in job(os.fsdecode(b"echo caf\xe9")).stdout
