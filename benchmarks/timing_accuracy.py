"""Target: the reported median is within 2% of the median of a bare timing loop.

A real worker and a separate script without benchsuite run interleaved steps of resnet18. Both are restarted many times,
because two processes can differ by more than the target.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from helpers.pairs import conclude, interleave, ratios, verdict, with_interval

from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch import summary
from benchsuite.runner.launch.handle import Handle, Run
from benchsuite.runner.launch.pool import Pool

WARMUP, STEPS = 1, 3
BARE = f"""
import statistics, sys, time, torch, torchvision
device = sys.argv[1]
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
model, x = torchvision.models.resnet18().eval().to(device), torch.randn(1, 3, 224, 224, device=device)
wait = torch.get_device_module(device).synchronize
for _ in sys.stdin:
    times = []
    for _ in range({WARMUP + STEPS}):
        started = time.perf_counter()
        with torch.no_grad():
            model(x)
        wait()
        times.append(time.perf_counter() - started)
    print(1000 * statistics.median(times[{WARMUP}:]), flush=True)
"""


def pair_of_processes(server, run, rounds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", BARE, run.spec.device], **pipes) as script,
        run.processes(server, time.monotonic() + 600) as processes,
    ):
        worker = Handle(run, processes)
        worker.build()

        def bare():
            print(file=script.stdin, flush=True)
            return float(script.stdout.readline())

        sides = {"bare": bare, "reported": lambda: summary.timing([worker.time()], run.spec).median_ms}
        interleave(sides, 2)
        return ratios(interleave(sides, rounds), "reported", "bare")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("-d", "--device", default="cpu")
    given = parser.parse_args()
    spec = RunSpec(
        model="resnet18", device=given.device, weights="random", data="synthetic", warmup=WARMUP, steps=STEPS
    )
    with Pool() as pool:
        run = Run(spec=spec, log=Path(os.devnull))
        run.preload(first := run.first_server(pool))
        server = run.model_server(first)
        by_process = [median(pair_of_processes(server, run, given.rounds)) for _ in range(given.processes)]
    ratio, low, high = with_interval(by_process)
    pairs = f"{given.processes * given.rounds} pairs in {given.processes} pairs of processes"
    print(f"reported / bare: {ratio:.3f} ({low:.3f} to {high:.3f}), {pairs}: {verdict('2%', abs(ratio - 1) <= 0.02)}")
    conclude()


if __name__ == "__main__":
    main()
