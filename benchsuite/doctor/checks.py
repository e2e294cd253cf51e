"""Runs all checks, in an order in which no check disturbs the next one."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchsuite.doctor import noise, site, software
from benchsuite.machine import nvidia, processor
from benchsuite.machine.disturbance import Watch
from benchsuite.machine.finding import Finding
from benchsuite.runner.launch import locks
from benchsuite.sweep.plan import SlurmOptions

IDLE_S = 1.0


def _idle_checks() -> Iterator[Finding]:
    watch = Watch()
    watch.start()
    time.sleep(IDLE_S)
    watch.stop(0)
    yield from watch.load()
    yield processor.governor()
    if not nvidia.visible():
        yield Finding(
            "gpu",
            "unchecked",
            "nvidia-smi is missing, or shows no GPU that you may use.",
            "For -d cuda, run this on a node with a GPU.",
        )
    for gpu in nvidia.visible():
        yield from nvidia.at_rest(gpu)


def examine(
    *,
    device: str,
    threads: int | None,
    quick: bool,
    models_dir: Path | None,
    slurm: SlurmOptions,
    progress: Callable[[str], None],
) -> Iterator[Finding]:
    """While another run is measuring, this skips the heavy checks, which would disturb that run."""
    busy = locks.any_is_taken()
    yield from _idle_checks()
    yield from software.checked(threads, importing=not busy)
    yield site.assets(models_dir)
    yield from site.slurm(slurm)
    if busy or quick:
        cause = "Another benchsuite run is measuring." if busy else "It is not measured with --quick."
        remedy = "Try again when it is done." if busy else "Run without --quick."
        yield Finding("noise", "unchecked", cause, remedy)
        yield Finding("throttling", "unchecked", cause, remedy)
    else:
        yield from noise.measured(device, threads, progress)
