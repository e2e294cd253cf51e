"""Runs the real command line, in a folder of the test's own."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from benchsuite import cli

ROOT = Path(__file__).parents[1]
QUICK = ("--processes", "1", "--warmup", "1", "--steps", "2", "--no-profile")
# For a toy that tells the test how far it has got, in a file.
WRITES = ("--allow-writes", ".")
MARK = "BENCHSUITE_TEST_FOLDER"


def python_path(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


class Shell:
    """`toys.py` is in its folder. Every process that it starts carries a mark, by which `survivors` finds it."""

    def __init__(self, folder, **env):
        self.folder = folder
        self.env = {"BENCHSUITE_HOME": str(folder / "assets"), MARK: str(folder), "NULLGPU_MACHINE": str(folder)}
        self.env |= env
        self.root = ROOT
        # A command that starts Python, such as one that changes the user.
        self.launcher = []
        self.started = []
        (folder / "toys.py").write_text((ROOT / "tests" / "toys.py").read_text())

    def start(self, *arguments, **env):
        process = subprocess.Popen(
            [*self.launcher, sys.executable, "-m", "benchsuite", *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": python_path(self.root), **self.env, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def __call__(self, *arguments, expect=0, **env):
        return finish(self.start(*arguments, **env), expect)

    def results(self):
        files = sorted(path for path in self.folder.glob("results/*/*.json") if ".trace" not in path.suffixes)
        return [json.loads(path.read_text()) for path in files]

    def statuses(self):
        return [result["status"] for result in self.results()]

    def reached(self, name):
        """Wait until a toy model says that it has got so far. Returns its process id."""
        path = self.folder / name
        return int(until(lambda: path.exists() and path.read_text()))

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == str(self.folder):
                    found.append(process)
        return found

    def assert_nothing_left(self):
        with suppress(TimeoutError):
            until(lambda: not self.survivors(), seconds=15)
        left = self.survivors()
        commands = [process.cmdline() for process in left]
        for process in left:
            process.kill()
        assert commands == []


def finish(process, expect=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert "Traceback" not in out + err, out + err
    assert process.returncode == expect, out + err
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)
    return value


def parser_of(command):
    with patch.object(argparse.ArgumentParser, "parse_known_intermixed_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with suppress(SystemExit), patch("signal.signal"):
            cli.main([command])
    return parse.call_args.args[0]


def block(page, language):
    """The first example in that language on a page of the docs."""
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def private_zoo(folder):
    """Writes the docs' example into `folder`/mine, and returns the model's own folder."""
    model = folder / "mine" / "mlp"
    model.mkdir(parents=True)
    for name, language in (("__init__.py", "python"), ("metadata.toml", "toml")):
        (model / name).write_text(block("docs/adding-models.md", language))
    return model
