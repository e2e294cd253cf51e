"""Checks `run` and `ab` on scripts against plain processes that measure themselves with a few lines.

Targets: in each of 40 workloads, the test, the samples in a step and the FLOPs are equal or null, and the time is
within 5%. For 18 of 20 changes, the interval of `ab` holds the ratio of the plain processes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from math import isclose
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers.flops import flops_in
from helpers.pairs import ROOT, conclude, verdict

SCRIPT = Path(__file__).with_name("workloads.py")
LOOPS = {
    "mlp": ("eval", "plain", "loader", "sampler", "accumulate", "closure", "teacher", "plain every=15 pause_ms=100"),
    "cnn": ("eval", "plain adam=1", "loader load_us=400", "loader load_us=800 workers=1", "sampler", "validate"),
    "gpt": ("eval", "plain", "loader", "accumulate", "checkpoint", "validate", "plain bf16=1", "teacher"),
    "gru": ("eval", "plain", "accumulate", "closure", "validate", "eval every=10 pause_ms=30"),
    "encoder": ("eval", "plain adam=1", "loader", "sampler", "checkpoint", "teacher", "plain fp64=1"),
    "wide": ("eval", "eval in_place=0", "plain in_place=0", "accumulate in_place=0", "eval batch=3"),
}
WORKLOADS = [f"{model} {loop}" for model, loops in LOOPS.items() for loop in loops]
# The arguments of A, and those that B adds.
CHANGES = [
    ("mlp plain", "every=20 pause_ms=100"),
    ("wide eval", "in_place=0"),
    ("cnn loader", "load_us=500"),
    ("gpt plain", "depth=3"),
    ("mlp plain batch=64", "bf16=1"),
    ("cnn plain", "every=5 pause_ms=50"),
    ("wide eval depth=5", "in_place=0"),
    ("cnn loader load_us=800", "workers=1"),
    ("encoder plain", "batch=24"),
    ("cnn plain", "fp64=1"),
    ("gru eval", "every=50 pause_ms=100"),
    ("wide eval in_place=0", "batch=32"),
    ("gpt loader", "load_us=100"),
    ("mlp plain", "adam=1"),
    ("gpt eval", "bf16=1"),
    ("encoder plain every=10 pause_ms=40", "pause_ms=10"),
    ("wide plain in_place=0", "depth=4"),
    ("encoder loader load_us=300", "load_us=0"),
    ("gru plain", "depth=2"),
    ("mlp plain", "fp64=1"),
]
ENV = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


def plain(arguments, seconds):
    command = [sys.executable, SCRIPT, *arguments.split()]
    return json.loads(subprocess.check_output(command, env=ENV | {"PLAIN_SECONDS": str(seconds)}))


def measured(command, *flags, arguments):
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "benchsuite", command, SCRIPT, *flags, "--json", "out.json", "--"]
        subprocess.run([*words, *arguments.split()], cwd=folder, env=ENV, capture_output=True, check=False)
        return json.loads(Path(folder, "out.json").read_text())[0]


def check_workload(arguments, seconds):
    """A plain process runs before and after, so that a steady drift of the machine cancels."""
    before = plain(arguments, seconds)
    result = measured("run", "--processes", "2", "--budget", str(seconds), arguments=arguments)
    after = plain(arguments, seconds)
    timing, flops = result["timing"], flops_in(result)
    samples = timing["samples_per_step"]
    ratio = timing["mean_ms"] / fmean([before["ms"], after["ms"]])
    is_right = result["spec"]["test"] == after["test"] and flops in (None, after["flops"])
    is_right &= samples is None or isclose(samples, after["samples"], rel_tol=0.02)  # A run ends inside a cycle.
    shown = f"{samples and round(samples, 1)} | {flops} | {'yes' if is_right else f'NO: {after}'}"
    print(f"| {arguments} | {shown} | {ratio:.3f} | {after['ms'] / before['ms']:.3f} |", flush=True)
    return is_right, abs(ratio - 1) <= 0.05


def check_change(arguments, added, seconds):
    def plain_ms(*sides):
        return [plain(side, seconds)["ms"] for side in sides]

    a_ms, b_ms = plain_ms(arguments, f"{arguments} {added}")
    found = measured("ab", f"--b=-- {added}", "--no-profile", "--processes=4", "--steps=10", arguments=arguments)
    later_b_ms, later_a_ms = plain_ms(f"{arguments} {added}", arguments)
    ratio, (low, high) = (b_ms + later_b_ms) / (a_ms + later_a_ms), found["ci95"]
    both = f"{b_ms / a_ms:.3f}, {later_b_ms / later_a_ms:.3f}"
    print(f"| {arguments} | {added} | {ratio:.3f} ({both}) | {found['ratio']:.3f} ({low:.3f}–{high:.3f}) |", flush=True)
    return low <= ratio <= high


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["workloads", "changes"])
    parser.add_argument("--seconds", type=float, default=1, help="how long each process measures")
    flags = parser.parse_args()
    if flags.only != "changes":
        print("| Workload | Samples | FLOPs | Right or null | Time / plain | Second plain process / first |")
        right, close = map(sum, zip(*(check_workload(each, flags.seconds) for each in WORKLOADS), strict=True))
        print(f"Right or null: {right} of {len(WORKLOADS)}: {verdict('counts', right == len(WORKLOADS))}")
        print(f"Within 5%: {close} of {len(WORKLOADS)}: {verdict('times', close == len(WORKLOADS))}")
    if flags.only != "workloads":
        print("| A | B adds | Plain ratio (first, second) | ab |")
        held = sum(check_change(*each, flags.seconds) for each in CHANGES)
        print(f"The interval holds the plain ratio: {held} of {len(CHANGES)}: {verdict('intervals', held >= 18)}")
    conclude()


if __name__ == "__main__":
    main()
