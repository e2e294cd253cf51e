"""Targets: ten times the layers or steps cost at most 12 times as much; 10,000 steps use no more memory than 100."""

import gc
import tracemalloc
from functools import partial
from statistics import median

from helpers.pairs import conclude, interleave, ratios, seconds, verdict
from profiler_overhead import make_step, time_pass, tiny_layers

import benchsuite

PASSES = {"time pass": time_pass, "every pass": partial(benchsuite.profile, operators=True)}


def cost(profile, layers, steps):
    model, x = tiny_layers(layers)
    step = make_step(model, x, "train")

    def measure():
        gc.collect()
        return seconds(lambda: profile(model, step, steps))

    return measure


def held_bytes():
    model, x = tiny_layers(20)
    step, held = make_step(model, x, "train"), {}
    tracemalloc.start()
    with benchsuite.Profiler(model) as profiler:
        for count in range(1, 10_001):
            step()
            profiler.step()
            if count in (100, 10_000):
                gc.collect()
                held[count] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held[100], held[10_000]


def main():
    gc.freeze()
    for name, profile in PASSES.items():
        for what, large in (("layers", (2000, 5)), ("steps", (200, 50))):
            measured = interleave({"small": cost(profile, 200, 5), "large": cost(profile, *large)}, 7)
            ratio = median(ratios(measured, "large", "small"))
            print(f"{name}, ten times the {what}: {ratio:.1f}×: {verdict(f'{name} {what}', ratio <= 12)}", flush=True)
    short, long = held_bytes()
    print(f"memory after 100 steps: {short:,} B; after 10,000: {long:,} B: {verdict('memory', long <= short)}")
    conclude()


if __name__ == "__main__":
    main()
