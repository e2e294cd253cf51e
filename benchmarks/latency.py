"""How long a user waits.

Targets: `run.py resnet50` within 15 s, and its first line within 1 s; the smoke suite within 60 s; --help and --list
under 0.5 s, without torch. It also times shorter settings, and shows what they do to the interval.
"""

import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import accumulate
from math import log
from pathlib import Path
from statistics import fmean, median
from subprocess import PIPE, STDOUT
from time import perf_counter

from helpers.pairs import ROOT, conclude, interleave, seconds, verdict

from benchsuite.results.store import read_checked
from benchsuite.runner.launch.summary import interval
from benchsuite.runner.loop import LEAST_STEPS

SHORTER = ("--budget 1", "--budget 0.5 --processes 4", "--budget 1 --processes 4 --no-profile")


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, check=True)


def report(what, times, limit_s):
    print(f"{what}: median {median(times):.2f} s, slowest {max(times):.2f} s: {verdict(what, max(times) < limit_s)}")


def first_line_s(*arguments):
    started = perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=PIPE, stderr=STDOUT) as process:
        process.stdout.readline()
        waited_s = perf_counter() - started
        process.stdout.read()
    return waited_s


def half_width(samples_ms, processes, budget_s):
    """The mean over all neighbouring processes, if each had stopped at this budget."""
    medians = []
    for steps in samples_ms:
        count = 1 + sum(total < 1000 * budget_s for total in accumulate(steps))
        medians.append(median(steps[: max(count, LEAST_STEPS)]))
    intervals = (interval(medians[at : at + processes]) for at in range(len(medians) - processes + 1))
    return fmean(log(high / low) / 2 for low, high in intervals)


def main():
    for flag in ("--help", "--list"):
        report(f"run.py {flag}", [seconds(partial(run, "run.py", flag)) for _ in range(10)], 0.5)
        imported = re.search(rb"\|\s+torch$", run("-X", "importtime", "run.py", flag).stderr, re.MULTILINE)
        print(f"run.py {flag} imports no torch: {verdict(flag, not imported)}")
    with tempfile.TemporaryDirectory() as folder:
        # The first run also measures the machine's limits, as a new user's first run does.
        os.environ["XDG_CACHE_HOME"] = folder
        command = "run.py", "resnet50", "--results-dir", folder
        sides = {flags: partial(seconds, partial(run, *command, *flags.split())) for flags in ("", *SHORTER)}
        times = interleave(sides, 3)
        report("run.py resnet50", times.pop(""), 15)
        for flags, spent in times.items():
            print(f"with {flags}: median {median(spent):.2f} s")
        quick = "--steps", "1", "--processes", "1", "--no-profile"
        report("its first line", [first_line_s(*command, *quick) for _ in range(8)], 1)
        report("the smoke suite", [seconds(lambda: run("run.py", "--suite", "smoke", "--results-dir", folder))], 60)
        run(*command, "--processes", "30", "--no-profile", "--json", file := Path(folder, "many.json"))
        samples_ms = read_checked(file)[0].timing.samples_ms
        print(f"its step: {median(map(median, samples_ms)):.0f} ms")
        for processes, budget_s in ((3, 2.5), (3, 1), (4, 0.5), (4, 1)):
            print(f"{processes} processes of {budget_s} s: ±{half_width(samples_ms, processes, budget_s):.1%}")
    conclude()


if __name__ == "__main__":
    main()
