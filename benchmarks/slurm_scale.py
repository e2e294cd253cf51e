"""Targets: a 2,000-entry plan is submitted in under 10 s, and polled with one squeue call a round.

It starts a private cluster, so it needs root.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers.pairs import ROOT, conclude, seconds, verdict

sys.path.insert(0, str(ROOT / "tests"))
from cluster import Cluster

from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm.monitor import Monitor

ENTRIES = 2000
ROUNDS = 5


def run(*flags):
    return subprocess.run([sys.executable, ROOT / "run.py", "--slurm", *flags], check=False).returncode


def scale(cluster, folder):
    sizes = ",".join(map(str, range(1, ENTRIES // 2 + 1)))
    flags = ["resnet18", "-t", "eval,train", "--bs", sizes, "--sbatch", "hold", "--no-wait", "--results-dir", folder]
    took_s = seconds(lambda: run(*flags))
    queued = len(cluster.runs())
    print(f"{queued:,} jobs submitted in {took_s:.1f} s: {verdict('submission', took_s < 10 and queued == ENTRIES)}")

    spy = folder / "squeue"
    spy.write_text(f'#!/bin/sh\necho >> {folder}/calls\nexec {shutil.which("squeue")} "$@"\n')
    spy.chmod(0o755)
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    monitor = Monitor(SweepFolder.find("latest", folder))
    round_s = min(seconds(lambda: (monitor.look(), monitor.judge())) for _ in range(ROUNDS))
    calls = len((folder / "calls").read_text()) / ROUNDS
    met = verdict("polling", calls == 1 and len(monitor.active()) == ENTRIES)
    print(f"a round sees {len(monitor.active()):,} jobs with {calls:g} squeue call(s), in {round_s:.2f} s: {met}")


def main():
    with Cluster(port=16837) as cluster, tempfile.TemporaryDirectory() as folder:
        os.environ["SLURM_CONF"] = cluster.conf
        scale(cluster, Path(folder))
    conclude()


if __name__ == "__main__":
    main()
