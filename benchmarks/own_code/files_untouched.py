"""Checks that measuring a script changes no file. Start it in a folder that holds the script's finished training.

    files_untouched.py [--kills N] [--pairs N] SCRIPT.py -- ARGS

Targets: the folder is the same byte for byte after a run, and after each kill -9 of all the run's processes. The step
is within 2% of its time with --allow-writes, which `ab` measures in a copy of the folder.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.pairs import ROOT, conclude, seconds, verdict


def contents():
    return {
        path: (
            path.stat().st_mode,
            path.stat().st_mtime_ns,
            path.is_file() and hashlib.sha256(path.read_bytes()).digest(),
        )
        for path in Path().rglob("*")
    }


def kill_after(command, delay_s):
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        time.sleep(delay_s)
        processes = [run, *run.children(recursive=True)]
        for action in ("suspend", "kill"):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, action)()


def check_files(scratch, script, arguments, kills):
    before = contents()
    command = [sys.executable, ROOT / "run.py", script, "--results-dir", scratch, "--budget", "2", "--", *arguments]
    whole_s = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    print(f"{len(before)} entries after a run: {verdict('a run', contents() == before)}")
    draws = random.Random(0)
    for _ in range(kills):
        kill_after(command, draws.uniform(0.2, 0.9) * whole_s)
    print(f"after {kills} kills: {verdict('kill -9', contents() == before)}")


def check_step(scratch, script, arguments, pairs):
    copy = shutil.copytree(".", scratch / "copy")
    flags = ["--a=--allow-writes /", "--processes", str(pairs), "--json", scratch / "ab.json"]
    command = [sys.executable, "-m", "benchsuite", "ab", script, *flags, "--", *arguments]
    subprocess.run(
        command, cwd=copy, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False, stdout=subprocess.DEVNULL
    )
    [found] = json.loads((scratch / "ab.json").read_text())
    (low, high), met = found["ci95"], verdict("the step", abs(found["ratio"] - 1) <= 0.02)
    print(f"step: {found['old_ms']:.1f} ms; ratio {found['ratio']:.3f} ({low:.3f} to {high:.3f}); {met}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs="*")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if flags.kills:
            check_files(Path(scratch), flags.script, flags.arguments, flags.kills)
        if flags.pairs:
            check_step(Path(scratch), flags.script, flags.arguments, flags.pairs)
    conclude()


if __name__ == "__main__":
    main()
