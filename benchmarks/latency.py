"""How long a user waits.

Targets: `run.py resnet50` within 30 s; the smoke suite within 120 s; --help and --list under 0.5 s, without torch.
"""

import os
import re
import subprocess
import sys
import tempfile
from statistics import median

from helpers.pairs import ROOT, conclude, seconds, verdict


def run(*arguments, **env):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | env, capture_output=True, check=True)


def report(what, times, limit_s):
    print(f"{what}: median {median(times):.2f} s, slowest {max(times):.2f} s: {verdict(what, max(times) < limit_s)}")


def main():
    for flag in ("--help", "--list"):
        report(f"run.py {flag}", [seconds(lambda flag=flag: run("run.py", flag)) for _ in range(10)], 0.5)
        imported = re.search(rb"\|\s+torch$", run("-X", "importtime", "run.py", flag).stderr, re.MULTILINE)
        print(f"run.py {flag} imports no torch: {verdict(flag, not imported)}")
    with tempfile.TemporaryDirectory() as folder:
        # The first of these also measures the machine's limits, as a new user's first run does.
        command = "run.py", "resnet50", "--results-dir", folder
        report("run.py resnet50", [seconds(lambda: run(*command, XDG_CACHE_HOME=folder)) for _ in range(3)], 30)
        report("the smoke suite", [seconds(lambda: run("run.py", "--suite", "smoke", "--results-dir", folder))], 120)
    conclude()


if __name__ == "__main__":
    main()
