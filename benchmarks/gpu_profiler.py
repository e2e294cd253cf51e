"""The profiler on a GPU, on resnet50 at batch 32: what it costs, and whether its sums are right.

Targets: the time pass costs at most 1.10 times the plain step, analysis included; the layers' times add up to within 2%
of torch.profiler's kernel total; and reading NVML's sensors changes the step by at most 1%.
"""

import argparse
import gc
import os
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torchvision
from helpers.pairs import conclude, interleave, ratios, verdict, with_interval
from profiler_overhead import make_step, plain, time_pass, torch_profiler

from benchsuite.profiler.capture.devices import wall_ms
from benchsuite.results.spec import RunSpec
from benchsuite.runner.launch.handle import Handle, Run
from benchsuite.runner.launch.pool import Pool

CUDA, BATCH = torch.device("cuda"), 32
# The steps per profile. 5 is the default of `profile`, where starting and stopping the trace matters more.
BLOCKS = (5, 40)


def timed(work):
    gc.collect()
    return wall_ms(work, CUDA)


def interval(values):
    return "{:.3f} ({:.3f}–{:.3f})".format(*with_interval(values))


def overhead(test, model, step, steps, untraced_ms, pairs):
    """CUPTI stays attached after a trace, so the target is judged against steps from before the first one."""
    sides = {"plain": partial(plain, step, steps), "time": partial(time_pass, model, step, steps)}
    sides = {name: partial(timed, work) for name, work in sides.items()}
    sides["time"]()
    measured = interleave(sides, pairs)
    reference_ms = median(timed(partial(torch_profiler, step, steps, CUDA)) for _ in range(3))
    costs = [ms / steps / untraced_ms for ms in measured["time"]]
    print(
        f"{test}, {steps} steps of {untraced_ms:.2f} ms: the time pass costs {interval(costs)}: "
        f"{verdict(f'{test} overhead in {steps} steps', median(costs) <= 1.10)}. Against the plain steps between the "
        f"profiles it costs {interval(ratios(measured, 'time', 'plain'))}. "
        f"torch.profiler costs {reference_ms / steps / untraced_ms:.2f}."
    )


def sums(test, model, step, pairs, steps=5):
    def layers_ms():
        layers = time_pass(model, step, steps).to_dict()["layers"]
        return sum((layer["self_forward_ms"] or 0) + (layer["self_backward_ms"] or 0) for layer in layers)

    def kernels_ms():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as reference:
            wall_ms(partial(plain, step, steps), CUDA)
        return sum(event.device_time for event in reference.events() if event.device_type.name == "CUDA") / steps / 1e3

    found = ratios(interleave({"layers": layers_ms, "kernels": kernels_ms}, pairs), "layers", "kernels")
    met = verdict(f"{test} sums", abs(median(found) - 1) <= 0.02)
    print(f"{test}: the layers' sum divided by torch.profiler's kernel total is {interval(found)}: {met}.")


def sensors(pairs):
    spec = RunSpec(model="resnet50", device="cuda", batch_size=BATCH, weights="random", data="synthetic", steps=40)
    with Pool() as pool:
        run = Run(spec=spec, log=Path(os.devnull))
        run.preload(server := run.first_server(pool))
        with run.processes(run.model_server(server), time.monotonic() + 600) as processes:
            worker = Handle(run, processes)
            worker.build()

            def sampled():
                timed, readings = worker.time_with_sensors(worker.gpu)
                if not readings.others:
                    raise SystemExit(f"No sensor was read: {readings.no_power}")
                return median(timed.measured_ms)

            sampled()
            sides = {"on": sampled, "off": lambda: median(worker.time().measured_ms)}
            found = ratios(interleave(sides, pairs), "on", "off")
    met = verdict("sensors", abs(median(found) - 1) <= 0.01)
    print(f"The ratio of the step time with and without reading the sensors is {interval(found)}: {met}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=12)
    pairs = parser.parse_args().pairs
    warnings.simplefilter("ignore")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    cases = {}
    for test in ("eval", "train"):
        model = torchvision.models.resnet50().to(CUDA)
        step = make_step(model, torch.randn(BATCH, 3, 224, 224, device=CUDA), test)
        plain(step, 20)
        cases[test] = model, step, median(timed(partial(plain, step, 20)) for _ in range(pairs)) / 20
    gc.freeze()
    for test, (model, step, untraced_ms) in cases.items():
        for steps in BLOCKS:
            overhead(test, model, step, steps, untraced_ms, pairs)
        sums(test, model, step, pairs)
    sensors(pairs)
    conclude()


if __name__ == "__main__":
    main()
