"""How long a user waits, beside TorchBench.

    latency.py TORCHBENCH [SUITE ...]

TORCHBENCH is a checkout in which `python run.py resnet50` works. Targets: our first timing comes before its command
has ended, and our command ends within twice its time; --help and --list take under 0.5 s, without torch. Beside long
processes, the interval is no wider, the step is within 2%, and a sweep takes half the time.
"""

import re
import subprocess
import sys
import tempfile
from functools import partial
from math import log
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, PIPE
from time import perf_counter

from helpers.pairs import ROOT, conclude, interleave, ratios, seconds, verdict, with_interval

from benchsuite import load_results

ROUNDS = 7
RUN = "run.py", "resnet50", "-d", "cpu", "-t", "eval", "--bs", "2"
LONG = "--processes", "3", "--budget", "2.5"


def run(*arguments, folder=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True)


def beside_torchbench(checkout, folder):
    first_s = []

    def ours():
        started = perf_counter()
        command = [sys.executable, *RUN, "--results-dir", folder / "usual"]
        with subprocess.Popen(command, cwd=ROOT, stdout=DEVNULL, stderr=PIPE) as process:
            first_s.extend(perf_counter() - started for line in process.stderr if line.startswith(b"First timing"))
        return perf_counter() - started

    sides = {
        "the whole run": ours,
        "TorchBench": partial(seconds, partial(run, *RUN, folder=checkout)),
        "long": partial(seconds, partial(run, *RUN, *LONG, "--results-dir", folder / "long")),
    }
    times = interleave(sides, ROUNDS) | {"the first timing": first_s}
    print(f"TorchBench: {median(times['TorchBench']):.1f} s; long processes: {median(times['long']):.1f} s")
    for name, limit in (("the first timing", 1), ("the whole run", 2)):
        ratio, low, high = with_interval(ratios(times, name, "TorchBench"))
        print(
            f"{name}: {median(times[name]):.1f} s, {ratio:.2f}× ({low:.2f}–{high:.2f}): {verdict(name, ratio <= limit)}"
        )


def beside_long(folder):
    timings = {name: [result.timing for result in load_results(folder / name)] for name in ("usual", "long")}
    usual, long = (median(log(each.ci95_ms[1] / each.ci95_ms[0]) / 2 for each in side) for side in timings.values())
    print(f"the median interval: ±{usual:.1%}, and ±{long:.1%} if long: {verdict('interval', usual <= long)}")
    steps_ms = {name: [each.step_ms for each in side] for name, side in timings.items()}
    ratio, low, high = with_interval(ratios(steps_ms, "usual", "long"))
    print(f"the step: {ratio:.3f}× ({low:.3f}–{high:.3f}): {verdict('step', abs(ratio - 1) <= 0.02)}", flush=True)


def sweep(suite, folder):
    command = "run.py", "--suite", suite, "--results-dir", folder
    usual_s, long_s = (seconds(partial(run, *command, *flags)) for flags in ((), LONG))
    print(f"--suite {suite}: {usual_s:.0f} s, and {long_s:.0f} s if long: {verdict(suite, usual_s <= long_s / 2)}")


def main():
    for flag in ("--help", "--list"):
        slowest_s = max(seconds(partial(run, "run.py", flag)) for _ in range(10))
        imported = re.search(rb"\|\s+torch$", run("-X", "importtime", "run.py", flag).stderr, re.MULTILINE)
        print(f"run.py {flag}: at most {slowest_s:.2f} s: {verdict(flag, slowest_s < 0.5 and not imported)}")
    with tempfile.TemporaryDirectory() as name:
        beside_torchbench(Path(sys.argv[1]), folder := Path(name))
        beside_long(folder)
        for suite in sys.argv[2:]:
            sweep(suite, folder / suite)
    conclude()


if __name__ == "__main__":
    main()
