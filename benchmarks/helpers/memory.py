"""Runs `benchsuite memory` and `benchsuite run`, and reads their answers."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers.pairs import ROOT

MIB = 2**20


def answers(command, *arguments, after=(), folder=None):
    """What the command writes for --json, as a list. It is empty if the command gave no answer."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "answer.json"
        words = [sys.executable, "-m", "benchsuite", command, *map(str, arguments), "--json", file]
        words += ["--results-dir", Path(scratch) / "results", *(["--", *map(str, after)] if after else [])]
        done = subprocess.run(words, cwd=folder or ROOT, capture_output=True, text=True, check=False)
        if not file.exists():
            print(done.stderr.strip()[-300:])
            return []
        found = json.loads(file.read_text())
    return found if isinstance(found, list) else [found]
