"""Measures how much identical runs differ here, and so how small a change `compare` can find."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations, permutations
from math import comb, log
from pathlib import Path
from statistics import median, stdev

import numpy as np

from benchsuite.analysis.estimate import CHANGES
from benchsuite.analysis.verdict import compare
from benchsuite.machine import nvidia
from benchsuite.machine.finding import Finding
from benchsuite.machine.processor import Watch
from benchsuite.results.comparison import THRESHOLD
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec, default_precision
from benchsuite.runner.launch import locks
from benchsuite.runner.launch.measure import RunContext, measure
from benchsuite.runner.launch.pool import Pool
from benchsuite.zoo import registry

MODEL, RUNS, BUDGET_S, TIMEOUT_S = "resnet18", 4, 0.6, 120
# The size of a sweep of the zoo in eval and train. The benchmarks of a sweep share one false alarm rate.
SWEEP = 140
# The machine is noisy if `compare` cannot detect a slowdown of this size in all layers.
NOISY_ABOVE = 0.10
REMEDY = "Use `benchsuite ab`, which cancels drift; raise --processes; or use a quieter machine or an --exclusive node."
SIZES = (0.025, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.12, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2, 3)
# A slowdown must be detected in this share of all pairs of runs.
POWER = 0.8


def _runs(device: str, threads: int | None, progress: Callable[[str], None]) -> list[Result]:
    """Stops at the first run that fails. All files go to a temporary folder."""
    batch_size = 1 if device == "cpu" else registry.metadata_of(MODEL).default_batch_size("eval", device) or 1
    runs: list[Result] = []
    with tempfile.TemporaryDirectory() as scratch, Pool() as pool, ExitStack() as held:
        for key in [gpu.uuid for gpu in nvidia.visible()] if device.startswith("cuda") else [locks.cpu_key()]:
            held.enter_context(locks.device_lock(key, device, pool.stop, progress, work="doctor"))
        spec = RunSpec(
            model=MODEL,
            device=device,
            batch_size=batch_size,
            precision=default_precision(MODEL, device),
            weights="random",
            data="synthetic",
            threads=threads,
            budget_s=BUDGET_S,
            timeout_s=TIMEOUT_S,
            env=dict.fromkeys(["TMPDIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"], scratch),
        )
        context = RunContext(log=Path(scratch, "log"), trace=Path(scratch, "trace"), samples_only=True)
        while len(runs) < RUNS and all(run.timing for run in runs):
            progress(f"Timing {MODEL}, run {len(runs) + 1} of {RUNS}")
            runs.append(measure(spec, context, pool))
    return runs


def _size(share: float | None) -> str:
    return f"{share:.1%}".replace(".0%", "%") if share else f"over {SIZES[-1]:.0%}"


def judged(runs: Sequence[Result]) -> Iterator[Finding]:
    medians_ms = [median(steps) for run in runs if run.timing for steps in run.timing.samples_ms]
    spec = runs[0].spec
    text = (
        f"{len(medians_ms)} processes took {min(medians_ms):,.2f} to {max(medians_ms):,.2f} ms for a step of"
        f" {spec.model} on {spec.device}: a standard deviation of {stdev(map(log, medians_ms)):.1%}."
    )
    slowdowns = {"all layers equally": in_every_layer}
    slowdowns |= {"one layer": in_one_layer} if all(run.layer_samples for run in runs) else {}
    sizes = {name: [smallest_found(runs, add, n) for n in (1, SWEEP)] for name, add in slowdowns.items()}
    found = (f"{_size(one)} in {name} ({_size(many)} in a sweep of {SWEEP})" for name, (one, many) in sizes.items())
    text += f" The smallest slowdown of a step that `compare` can detect is about: {'; '.join(found)}"
    whole = sizes["all layers equally"][0]
    noisy = whole is None or whole > NOISY_ABOVE
    yield Finding("noise", "warning", f"{text}.", REMEDY) if noisy else Finding("noise", "ok", f"{text}.")
    if alarms := false_alarms(runs):
        text = f"`compare` reported a change in {alarms} of {comb(len(runs), 2)} pairs of identical runs."
        yield Finding("noise", "warning", text, REMEDY)


def measured(device: str, threads: int | None, progress: Callable[[str], None]) -> Iterator[Finding]:
    """Measures the noise. It also checks for throttling, which appears only under load."""
    watch = Watch()
    watch.start()
    runs = _runs(device, threads, progress)
    watch.stop(0)
    if runs[-1].timing is None:
        cause = str(runs[-1].error).partition(" (log: ")[0]
        remedy = f"Run `benchsuite run {MODEL} -d {device}` for details."
        yield Finding("noise", "unchecked", f"{MODEL} could not be timed: {cause.rstrip('.')}.", remedy)
        yield Finding("throttling", "unchecked", "Throttling appears only under load.", "Fix the failed run above.")
        return
    yield from judged(runs)
    if any("load" in run.warning_codes for run in runs):
        yield Finding("noise", "warning", "Other processes were busy during the timing.", "Stop them and try again.")
    yield from watch.throttling()
    yield from nvidia.throttling(sorted({cause for run in runs if run.gpu for cause in run.gpu.throttled_by or ()}))


def _with_longer_steps(result: Result, share: float) -> Result:
    assert result.timing is not None
    return replace(result, timing=result.timing.scaled(1 + share))


def in_every_layer(result: Result, share: float) -> Result:
    """The layers' shares stay as they are, so only the step's time can show it."""
    samples = result.layer_samples
    slower = samples and replace(samples, self_ms=[[(1 + share) * ms for ms in row] for row in samples.self_ms])
    return replace(_with_longer_steps(result, share), layer_samples=slower)


def in_one_layer(result: Result, share: float) -> Result:
    """Slows the largest layer, whose own noise hides a change best."""
    samples, timing = result.layer_samples, result.timing
    assert samples is not None and timing is not None
    rows = np.array(samples.self_ms)
    layer = rows.mean(axis=0).argmax()
    rows[:, layer] *= 1 + share * max(timing.median_ms, median(rows.sum(axis=1))) / rows[:, layer].mean()
    return replace(_with_longer_steps(result, share), layer_samples=replace(samples, self_ms=rows.tolist()))


def smallest_found(
    runs: Sequence[Result], slowed: Callable[[Result, float], Result], benchmarks: int = 1
) -> float | None:
    """As a share of the step, in a sweep of so many `benchmarks`. None if not even the largest size is found."""
    pairs = list(permutations(runs, 2))
    for size in SIZES:
        verdicts = [
            compare([(old, slowed(new, size))], THRESHOLD, benchmarks=benchmarks)[0].verdict for old, new in pairs
        ]
        if verdicts.count("slower") >= POWER * len(pairs):
            return size
    return None


def false_alarms(runs: Sequence[Result]) -> int:
    return sum(compare([pair], THRESHOLD)[0].verdict in CHANGES for pair in combinations(runs, 2))
