"""Queries, advice and call graphs as flags of `run` and `show`."""

import io
import json
import os
import pstats
import pty
import re
import shlex
import subprocess
import sys

import jsonschema
import pandas as pd
import pytest
from commands import ROOT, Shell

import benchsuite
from benchsuite.errors import UsageError
from benchsuite.results import store

BRIEF = ("--processes", "1", "--warmup", "1", "--steps", "2")
RELEASED = ROOT / "tests" / "results" / "released" / "0.1.0"
NET = """import torch
from torch import nn

def make(n):
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.MaxPool2d(5, 1)), torch.randn(n, 8, 200, 200)
"""


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """One sweep of two runs with every pass, and what it printed."""
    shell = Shell(tmp_path_factory.mktemp("night"))
    (shell.folder / "net.py").write_text(NET)
    flags = "--view", "line", "--top", "2", "--advise", "--flow", "--call-graph"
    shell.printed = shell("run", "net.py:make", "-t", "eval,train", *BRIEF, *flags).stdout
    (shell.sweep,) = shell.folder.glob("results/*")
    shell.file = next(shell.sweep.glob("0000*cpu.json"))
    return shell


def test_a_run_adds_the_passes_that_it_needs_and_answers(night):
    for text in (": ok: ", "by the Python line", "Advice on a step", "under cProfile"):
        assert night.printed.count(text) == 2
    assert "Not checked" not in night.printed
    for path in re.findall("cProfile: (/.*)", night.printed):
        assert pstats.Stats(path).get_stats_profile().func_profiles["_conv_forward"].ncalls == "1"
    assert len(list(night.sweep.glob("*.prof"))) == 2
    jsonschema.validate(night.results()[1], store.json_schema())


def test_the_advised_command_runs(night):
    (command, *_) = re.findall(r"To measure it: benchsuite (.*--b=--channels-last)", night.printed)
    night(*shlex.split(command), "--processes", "2", "--steps", "3", "--json", "ab.json")
    assert json.loads((night.folder / "ab.json").read_text())[0]["ratio"] < 1


@pytest.mark.parametrize("view", ["tree", "type", "operator", "line", "stack", "flow"])
def test_flags_and_python_give_the_same_rows(night, cli, view):
    printed = cli("show", night.file, "--view", view, "--min-flops", "1.5 M", "--only-step", "2", "--format", "json")
    assert json.loads(printed) == benchsuite.load_profile(night.file).query(view, min_flops=1.5e6, step=2).rows != []


def test_several_results_name_their_benchmark(night, cli, tmp_path):
    frame = pd.read_csv(io.StringIO(cli("show", night.sweep, "--type", "Conv2d", "--format", "csv")))
    assert [label.split()[1] for label in frame["benchmark"]] == ["eval", "train"]
    assert frame["backward_ms"].isna().tolist() == [True, False]
    cli("show", night.sweep, "--advise", "-o", "advice.json")
    assert [list(entry)[:3] for entry in json.loads((tmp_path / "advice.json").read_text())] == [
        ["benchmark", "step_ms", "findings"]
    ] * 2
    assert "holds one run" in cli("show", night.sweep, "--call-graph", "-o", "a.prof", expect=2)


def test_a_stored_profile_has_its_trace_and_call_graph(night, cli, tmp_path):
    benchsuite.load_profile(night.file).write_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert json.loads(cli("show", night.file, "--call-graph", "--format", "json"))["blocks"][0]["function"] == "invoke"
    assert len(cli("show", night.file, "--call-graph", "--min-ms", "0")) > len(cli("show", night.file, "--call-graph"))


def test_a_result_of_the_first_release_answers_what_it_can(cli):
    printed = cli("show", RELEASED, "--view", "type", "--advise")
    assert "LSTM" in printed and "Not checked: " in printed and "Left out word_lstm" in printed
    assert "only means" in cli("show", next(RELEASED.glob("0000*")), "--only-step", "1", expect=2)
    with pytest.raises(UsageError, match="its status is unsupported"):
        benchsuite.load_profile(next(RELEASED.glob("0001*")))


@pytest.mark.parametrize(
    ("terminal", "no_color", "colored"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_is_for_a_terminal_that_wants_it_and_torch_is_not_needed(night, terminal, no_color, colored):
    reading, writing = pty.openpty() if terminal else os.pipe()
    command = [sys.executable, "-X", "importtime", "-m", "benchsuite", "show", night.file, "--depth", "0"]
    env = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=env, cwd=ROOT, check=True)
    printed = os.read(reading, 4000)
    os.close(reading), os.close(writing)
    assert (b"(model)" in printed, b"\x1b[" in printed) == (True, colored)
    assert not re.search(rb"\|\s+torch$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--view layers", "tree or type or operator"),
        ("--columns speed", "choices are: name, type"),
        ("--name (", "not a valid regular expression"),
        ("--min-params 1B", "k, M, G or T"),
        ("--fold -o a.xlsx", "End it with .txt"),
        ("--fold -o nowhere/a.csv", "folder that exists"),
        ("--advise -o a.csv", "End it with .txt, .json"),
        ("--advise --fold -o a.json", "Only one of"),
        ("--format pprof", "--output"),
        ("--columns flops -o a.pb.gz", "does not apply"),
        ("--call-graph --min-ms 1 -o a.prof", "does not apply"),
        ("--format csv", "needs a file"),
        ("--advise --no-profile", "cannot go with --no-profile"),
        ("--stacks --no-profile", "cannot go with --no-profile"),
        ("--only-step 3 --steps 2", "greater than --steps"),
        ("--advise --slurm --no-wait", "benchsuite show"),
    ],
)
def test_a_bad_view_is_refused_before_the_run(cli, tmp_path, flags, message):
    assert message in cli("run", "resnet18", *flags.split(), expect=2)
    assert not (tmp_path / "results").exists()


def test_a_sweep_file_may_request_a_view(shell):
    (shell.folder / "night.toml").write_text('view = "type"\ncolumns = ["params", "flops"]\noutput = "types.csv"')
    shell("run", "toys.py:fine", *BRIEF, "--sweep", "night.toml")
    assert "Doing,20,32" in (shell.folder / "types.csv").read_text().splitlines()


@pytest.mark.parametrize("page", ["queries.md", "advice.md"])
def test_the_docs_show_commands_run(night, cli, page):
    commands = re.findall(
        r"^benchsuite show latest ([^#\n]*)", (ROOT / "docs" / "profiling" / page).read_text(), re.MULTILINE
    )
    assert commands
    for flags in commands:
        cli("show", night.file, *flags.split())


@pytest.mark.parametrize(
    "edit",
    [
        lambda profile: profile.update(frames=None),
        lambda profile: profile.update(layers=[]),
        lambda profile: profile.update(steps=9),
        lambda profile: profile.update(step_ms=0),
        lambda profile: profile["layers"].pop(),
        lambda profile: profile["layers"][1].update(self_forward_ms=-1),
        lambda profile: profile["limits"].update(flops_per_s=0),
        lambda profile: profile["sites"][0].update(owner=99),
        lambda profile: profile["flow"][1].update(inputs=[-2]),
        lambda profile: profile["call_graph"].pop(),
    ],
)
def test_an_edited_profile_is_refused(night, cli, tmp_path, edit):
    result = night.results()[0]
    edit(result["profile"])
    (tmp_path / "a.json").write_text(json.dumps(result))
    for flags in ([], ["--advise"]):
        assert "damaged profile" in cli("show", "a.json", *flags, expect=2)
