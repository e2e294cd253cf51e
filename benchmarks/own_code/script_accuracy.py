"""Checks `run SCRIPT.py` against the script alone. Start it in the script's working folder.

    script_accuracy.py --samples N SCRIPT.py -- ARGS                the mean step is within 5% of the script's own, its
                                                                    FLOPs and its N samples are equal or null, and at
                                                                    most 5% of it is unattributed
    script_accuracy.py --loaders                                    a slow DataLoader is the first advice, and its time
                                                                    is within 10% of the wait in a bare loop

Alone, the script runs in a plain Python process that only notes the time after each step of its first optimizer.
torch counts the FLOPs of one more step.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.flops import flops_in
from helpers.pairs import ROOT, conclude, interleave, ratios, verdict, with_interval

from benchsuite import load_profile

WARMUP = 5
ALONE = """
import json, os, runpy, sys, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
_, out, last, helpers, *sys.argv = sys.argv
counter, ends, first = runpy.run_path(helpers)["Counter"](), [], []
def note(optimizer, *_):
    first.append(optimizer)
    if optimizer is not first[0]:
        return
    if len(ends) == int(last):
        with open(out, "w") as file:
            json.dump([[1000 * (b - a) for a, b in zip(ends, ends[1:])], counter.get_total_flops()], file)
        os._exit(0)
    ends.append(time.perf_counter())
    if len(ends) == int(last):
        counter.__enter__()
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


def check_script(folder, script, arguments, pairs, steps, samples):
    def alone():
        # A run observes three steps before its warm-up.
        words = folder / "alone.json", str(3 + WARMUP + steps), ROOT / "benchmarks" / "helpers" / "flops.py"
        subprocess.run([sys.executable, "-c", ALONE, *words, script, *arguments], check=True, stdout=subprocess.DEVNULL)
        return fmean(json.loads((folder / "alone.json").read_text())[0][-steps:])

    def measured():
        flags = ("--processes", 1, "--warmup", WARMUP, "--steps", steps, *["--no-profile"] * bool(results))
        results.append(run(folder, script, arguments, *flags))
        return results[-1]["timing"]["mean_ms"]

    results = []
    times = interleave({"alone": alone, "run": measured}, pairs)
    ratio, low, high = with_interval(ratios(times, "run", "alone"))
    met = verdict("the step", abs(ratio - 1) <= 0.05)
    print(f"{median(times['alone']):.1f} ms alone; ratio {ratio:.3f} ({low:.3f} to {high:.3f}); {met}")
    result, flops = results[0], json.loads((folder / "alone.json").read_text())[1]
    for name, found, right in (
        ("test", result["spec"]["test"], "train"),
        ("samples", result["timing"]["samples_per_step"], samples),
        ("FLOPs", flops_in(result), flops),
    ):
        print(f"{name}: {found}, and {right} alone; {verdict(name, found in (None, right))}")
    share = result["profile"]["unattributed_ms"] / result["profile"]["step_ms"]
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
    parser.add_argument("--samples", type=int, help="in a step, as the script's arguments say")
    parser.add_argument("--loaders", action="store_true")
    parser.add_argument("script", nargs="?")
    parser.add_argument("arguments", nargs="*")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.script:
            check_script(Path(folder), flags.script, flags.arguments, flags.pairs, flags.steps, flags.samples)
        for kind, workers in [("waits", 0), ("waits", 2), ("computes", 0), ("computes", 1)] * flags.loaders:
            check_loader(Path(folder), kind, workers, flags.pairs)
    conclude()


if __name__ == "__main__":
    main()
