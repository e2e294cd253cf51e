"""How long a user waits, beside TorchBench.

    latency.py TORCHBENCH

TORCHBENCH is a checkout in which `python run.py resnet50` works. Targets: our first timing comes before its command
has ended, and our command ends within twice its time; --help and --list take under 0.5 s, without torch.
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


def run(*arguments, folder=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True)


def main():
    for flag in ("--help", "--list"):
        slowest_s = max(seconds(partial(run, "run.py", flag)) for _ in range(10))
        imported = re.search(rb"\|\s+torch$", run("-X", "importtime", "run.py", flag).stderr, re.MULTILINE)
        print(f"run.py {flag}: at most {slowest_s:.2f} s: {verdict(flag, slowest_s < 0.5 and not imported)}")
    with tempfile.TemporaryDirectory() as folder:
        first_s = []

        def ours():
            started = perf_counter()
            command = [sys.executable, *RUN, "--results-dir", folder]
            with subprocess.Popen(command, cwd=ROOT, stdout=DEVNULL, stderr=PIPE) as process:
                first_s.extend(perf_counter() - started for line in process.stderr if line.startswith(b"First timing"))
            return perf_counter() - started

        theirs = partial(seconds, partial(run, *RUN, folder=Path(sys.argv[1])))
        times = interleave({"the whole run": ours, "TorchBench": theirs}, ROUNDS) | {"the first timing": first_s}
        print(f"TorchBench: {median(times['TorchBench']):.1f} s")
        for name, limit in (("the first timing", 1), ("the whole run", 2)):
            ratio, low, high = with_interval(ratios(times, name, "TorchBench"))
            met = verdict(name, ratio <= limit)
            print(f"{name}: {median(times[name]):.1f} s, {ratio:.2f}× ({low:.2f}–{high:.2f}): {met}")
        widths = [log(high / low) / 2 for low, high in (result.timing.ci95_ms for result in load_results(folder))]
        print(f"the median interval: ±{median(widths):.1%}")
        print(f"the smoke suite: {seconds(lambda: run('run.py', '--suite', 'smoke', '--results-dir', folder)):.0f} s")
    conclude()


if __name__ == "__main__":
    main()
