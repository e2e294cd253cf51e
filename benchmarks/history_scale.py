"""`history` on a simulated year of nightlies: its time and memory once indexed, and what it finds."""

import json
import os
import random
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from time import perf_counter

import msgspec
from helpers.pairs import ROOT, conclude, verdict

sys.path.insert(0, str(ROOT / "tests"))
from simulated import FIRST_NIGHT, NOISY, Network

BENCHMARKS, NIGHTS, LAYERS, NODES = 137, 365, 300, 20
UPGRADE_NIGHT, UPGRADE_MODELS = 200, 9
WITH_PEAK = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from benchsuite import cli
from benchsuite.runner.worker.resident import peak_bytes
assert cli.main() == 0
print(peak_bytes(), file=sys.stderr)
"""


def write_year(folder):
    """Each benchmark gets 5% slower in one layer, twice. In nine, a new torch slows the depthwise layers."""
    draw, added = random.Random(0), set()
    for number in range(BENCHMARKS):
        network, change = Network(f"net{number}", LAYERS, seed=number), {}
        nights = draw.randrange(10, 180), draw.randrange(220, 355)
        events = {
            night: network.adding(path, 0.05) for night, path in zip(nights, draw.sample(network.paths, 2), strict=True)
        }
        if number < UPGRADE_MODELS:
            events[UPGRADE_NIGHT] = {"depthwise Conv2d": 1.4}
        added |= {(network.name, night) for night in events}
        for night in range(NIGHTS):
            change |= events.get(night, {})
            torch = "2.15.0" if night >= UPGRADE_NIGHT else "2.14.1"
            result = network.result(
                NOISY, change, night, torch=torch, hostname=f"n{draw.randrange(NODES)}", git_commit=str(night)
            )
            (folder / str(night)).mkdir(parents=True, exist_ok=True)
            (folder / str(night) / f"{number}.json").write_bytes(msgspec.json.encode(result))
    return added


def history(folder):
    return command(folder, "history", folder / "results", "--json", folder / "out")


def command(folder, *arguments):
    """Returns its seconds, its peak in bytes, and what it printed."""
    started = perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", WITH_PEAK, *arguments],
        env=os.environ | {"XDG_CACHE_HOME": str(folder)},
        capture_output=True,
        text=True,
        check=True,
    )
    return perf_counter() - started, int(done.stderr), done.stdout


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        added = write_year(folder / "results")
        seconds, peak, _ = history(folder)
        print(f"Indexing {BENCHMARKS * NIGHTS:,} results: {seconds:.0f} s, {peak / 1e6:.0f} MB")
        seconds, peak, text = map(max, zip(*(history(folder) for _ in range(3)), strict=True))
        print(f"Once indexed, slowest of 3: {seconds:.1f} s ({verdict('time', seconds <= 5)})", end=", ")
        print(f"{peak / 1e6:.0f} MB ({verdict('memory', peak <= 1e9)})")
        changes = json.loads((folder / "out").read_text())
        seconds, peak, _ = command(folder, "report", folder / "results", "-o", folder / "page.html")
        size = (folder / "page.html").stat().st_size
        print(f"Its page: {seconds:.1f} s, {peak / 1e6:.0f} MB, and {size / 1e6:.1f} MB on disk")
    found = {(one["model"], (datetime.fromisoformat(one["date"]) - FIRST_NIGHT).days) for one in changes}
    print(f"{len(found & added)} of {len(added)} changes found on their night; {len(found - added)} others")
    print(*(line for line in text.splitlines() if "with torch" in line), sep="\n")
    conclude()


if __name__ == "__main__":
    main()
