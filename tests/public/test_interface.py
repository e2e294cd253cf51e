"""A program that follows the user docs of a release keeps working. Each TOML file here lists what those docs show."""

import argparse
import inspect
import pkgutil
import shlex
import tomllib
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from commands import private_zoo

import benchsuite
from benchsuite import callbacks
from benchsuite.cli.flags.files import read_settings
from benchsuite.compat import callgraph, decorate, tfprof, torchprof
from benchsuite.errors import UsageError

RELEASES = sorted(Path(__file__).parent.glob("*.toml"))
# It has every pass.
PROFILED = Path(__file__).parents[1] / "results/released/0.1.0-passes/0000-net_py_make-eval-cpu.json"
# What a command needs besides its flags.
ARGUMENTS = {"compare": "OLD NEW", **dict.fromkeys(["show", "import", "report", "resume", "cancel"], "latest")}


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def shown(request):
    return tomllib.loads(request.param.read_text())


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    """Finds what a dotted name stands for. It starts with `benchsuite`, or with one of the docs' variables."""
    profile = benchsuite.load_profile(PROFILED)
    with benchsuite.Profiler(module := torch.nn.Linear(1, 1)) as profiler:
        module(torch.ones(1))
    zoo = private_zoo(tmp_path_factory.mktemp("zoo")).parent
    variables = argparse.Namespace(
        profile=profile,
        profiler=profiler,
        table=profile.query(),
        advice=profile.advise(),
        finding=profile.advise().findings[0],
        call_graph=profile.call_graph(),
        callback=callbacks.TrainerCallback(),
        model=benchsuite.load_model_by_name("mlp", zoo)("train", "cpu"),
        callgraph=callgraph,
        decorate=decorate,
        tfprof=tfprof,
        torchprof=torchprof,
    )
    return lambda name: pkgutil.resolve_name(name) if name.startswith("benchsuite.") else attrgetter(name)(variables)


def accepts(function, arguments):
    """A positional argument is a word, and a keyword argument is a word with `=`."""
    words = arguments.replace(",", " ").split()
    positional = [word for word in words if not word.endswith("=")]
    keywords = {word.removesuffix("="): None for word in words if word.endswith("=")}
    try:
        inspect.signature(function).bind(*positional, **keywords)
    except TypeError:
        return False
    return True


def test_a_call_that_no_longer_fits_is_noticed():
    def released(model, steps=5, *, device=None): ...
    def extended(model, steps=5, more=1, *, device=None, flow=False): ...
    def renamed(model, steps=5, *, where=None): ...
    def demanding(model, steps=5, *, device=None, flow): ...
    def keywords_only(*, model, steps=5, device=None): ...

    later = released, extended, renamed, demanding, keywords_only
    assert [accepts(function, "model, steps=, device=") for function in later] == [True, True, False, False, False]


def test_every_name_exists_and_every_call_fits(shown, find):
    for name in shown["names"]:
        find(name)
    calls = [call.removesuffix(")").split("(") for call in shown["calls"]]
    assert [(name, arguments) for name, arguments in calls if not accepts(find(name), arguments)] == []


def command_lines(shown):
    yield from shown["commands"]
    for commands, flags in shown["flags"].items():
        for command in commands.split():
            yield from (f"{command} {ARGUMENTS.get(command, '')} {flag}" for flag in flags)


class Parsed(Exception):
    """Ends a command before it does anything. It holds the arguments that the command does not know."""


def test_every_command_line_is_understood(shown, cli, monkeypatch):
    parse = argparse.ArgumentParser.parse_known_intermixed_args

    def parse_and_stop(parser, arguments):
        raise Parsed(*parse(parser, arguments)[1])

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_intermixed_args", parse_and_stop)
    for line in (*command_lines(shown), *shown["torchbench"]):
        with pytest.raises(Parsed) as parsed:
            cli(*shlex.split(line))
        assert parsed.value.args == (), line


def test_every_flag_of_run_is_a_key_of_a_settings_file(shown, tmp_path):
    lines = [line for line in command_lines(shown) if line.startswith("run ")]
    words = {word for line in lines for word in line.partition(" -- ")[0].split()}
    keys = {word.removeprefix("--") for word in words if word.startswith("--") and not word.startswith("--no-")}
    unknown = set()
    for key in keys:
        (tmp_path / "file.toml").write_text(f"{key} = true")
        try:
            read_settings(tmp_path / "file.toml")
        except UsageError as error:
            if "unknown key" in str(error):
                unknown.add(key)
    assert unknown == {"sweep", "list", "dry-run"}
