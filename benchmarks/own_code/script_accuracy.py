"""Checks `run SCRIPT.py` against the script alone. Start it in the script's working folder.

    script_accuracy.py [--pairs N] [--steps N] SCRIPT.py -- ARGS    the median step is within 5% of the script's own,
                                                                    and at most 5% of it is unattributed
    script_accuracy.py --loaders                                    a slow DataLoader is the first advice, and its time
                                                                    is within 10% of the wait in a bare loop

Alone, the script runs in a plain Python process that only notes the time after each optimizer step.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.pairs import ROOT, conclude, interleave, ratios, verdict, with_interval

from benchsuite import load_profile

WARMUP = 5
ALONE = """
import json, os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook
_, out, last, *sys.argv = sys.argv
ends = []
def note(*_):
    ends.append(time.perf_counter())
    if len(ends) == int(last):
        with open(out, "w") as file:
            json.dump([1000 * (later - earlier) for earlier, later in zip(ends, ends[1:])], file)
        os._exit(0)
register_optimizer_step_post_hook(note)
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
LOADING = """
import sys, time, torch
kind, workers, timed = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
torch.set_num_threads(1)
class Samples:
    def __len__(self): return 10**6
    def __getitem__(self, _):
        time.sleep(0.008) if kind == "waits" else sum(range(500_000))
        return torch.ones(512)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
batches, waits = iter(torch.utils.data.DataLoader(Samples(), 8, num_workers=workers)), []
while not timed or len(waits) < 50:
    started = time.perf_counter()
    x = next(batches)
    waits.append(1000 * (time.perf_counter() - started))
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
print(sum(waits[10:]) / 40)
"""


def run(folder, script, arguments, *flags):
    command = [sys.executable, ROOT / "run.py", script, "--results-dir", folder, "--json", folder / "result.json"]
    subprocess.run([*command, *map(str, flags), "--", *arguments], check=True, capture_output=True)
    return json.loads((folder / "result.json").read_text())[0]


def check_script(folder, script, arguments, pairs, steps):
    def alone():
        # A run observes three steps before its warm-up.
        command = [sys.executable, "-c", ALONE, folder / "alone.json", str(3 + WARMUP + steps), script, *arguments]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads((folder / "alone.json").read_text())[-steps:]

    def measured():
        flags = ("--processes", 1, "--no-profile", "--warmup", WARMUP, "--steps", steps)
        return run(folder, script, arguments, *flags)["timing"]["samples_ms"][0]

    times = interleave({"alone": alone, "run": measured}, pairs)
    for name, typical in (("median", median), ("mean", fmean)):
        each = {side: list(map(typical, runs)) for side, runs in times.items()}
        ratio, low, high = with_interval(ratios(each, "run", "alone"))
        met = verdict(f"the {name} step", abs(ratio - 1) <= 0.05)
        print(f"{name}: {median(each['alone']):.1f} ms alone; ratio {ratio:.3f} ({low:.3f} to {high:.3f}); {met}")
    profile = run(folder, script, arguments, "--processes", 1)["profile"]
    share = profile["unattributed_ms"] / profile["step_ms"]
    print(f"unattributed: {share:.1%}; {verdict('unattributed', share <= 0.05)}")


def check_loader(folder, kind, workers, pairs):
    (script := folder / "loading.py").write_text(LOADING)
    arguments, advice = [kind, str(workers)], []

    def alone():
        return float(subprocess.check_output([sys.executable, script, *arguments, "timed"]))

    def measured():
        data_ms = run(folder, script, arguments, "--processes", 1, "--budget", 3)["profile"]["data_ms"]
        advice.append(load_profile(folder / "result.json").advise().findings[0].kind)
        return data_ms

    times = interleave({"alone": alone, "run": measured}, pairs)
    ratio, low, high = with_interval(ratios(times, "run", "alone"))
    named = advice.count("slow_input")
    met = verdict(f"a loader that {kind}, {workers} workers", abs(ratio - 1) <= 0.1 and named == pairs)
    print(
        f"| {kind} | {workers} | {median(times['alone']):.1f} | {ratio:.3f} ({low:.3f} to {high:.3f})"
        f" | {named} of {pairs} | {met} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--loaders", action="store_true")
    parser.add_argument("script", nargs="?")
    parser.add_argument("arguments", nargs="*")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.script:
            check_script(Path(folder), flags.script, flags.arguments, flags.pairs, flags.steps)
        for kind, workers in [("waits", 0), ("waits", 2), ("computes", 0), ("computes", 1)] * flags.loaders:
            check_loader(Path(folder), kind, workers, flags.pairs)
    conclude()


if __name__ == "__main__":
    main()
