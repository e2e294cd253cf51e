"""Runs all checks, in an order in which no check disturbs the next one."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchsuite.doctor import noise, software
from benchsuite.errors import UsageError
from benchsuite.machine import nvidia, processor
from benchsuite.machine.finding import Finding
from benchsuite.machine.processor import Watch
from benchsuite.results.units import scaled
from benchsuite.runner.launch import locks
from benchsuite.sweep.plan import SlurmOptions
from benchsuite.sweep.slurm import client
from benchsuite.sweep.slurm.nodes import clusters_of, partition_nodes
from benchsuite.zoo import registry
from benchsuite.zoo.assets import home

IDLE_S = 1.0
MAX_NAMED_MODELS = 3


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
    yield assets(models_dir)
    yield from check_slurm(slurm)
    if busy or quick:
        cause = "Another benchsuite run is measuring." if busy else "It is not measured with --quick."
        remedy = "Try again when it is done." if busy else "Run without --quick."
        yield Finding("noise", "unchecked", cause, remedy)
        yield Finding("throttling", "unchecked", cause, remedy)
    else:
        yield from noise.measured(device, threads, progress)


def assets(models_dir: Path | None) -> Finding:
    """Checks that the default assets exist. Checksums take minutes, so only `install --check-only` verifies them."""
    try:
        needs = {
            model: registry.needs_of(model, models_dir).assets for model in registry.installed_by_default(models_dir)
        }
        every = {asset for wanted in needs.values() for asset in wanted}
        missing = {asset for asset in every if not asset.is_installed()}
    except (UsageError, OSError) as error:
        return Finding("assets", "warning", str(error), "Fix this error, or runs will fail with it too.")
    if not missing:
        return Finding("assets", "ok", f"All {len(every)} sets of weights and data are installed in {home()}.")
    models = [model for model, wanted in needs.items() if missing.intersection(wanted)]
    names = ", ".join(models[:MAX_NAMED_MODELS])
    if len(models) > MAX_NAMED_MODELS:
        names += ", …"
    text = (
        f"{len(missing)} of {len(every)} sets of weights and data are not in {home()}, so {len(models)} model(s)"
        f" would run with random weights or synthetic data ({names})."
    )
    size = scaled(sum(asset.size_bytes for asset in missing), "B")
    return Finding("assets", "warning", text, f"Run `benchsuite install` ({size}).")


def check_slurm(options: SlurmOptions) -> Iterator[Finding]:
    """Checks Slurm and the partition, without submitting a job."""
    try:
        client.require_slurm()
    except client.SlurmError:
        yield Finding("slurm", "unchecked", "Slurm's commands are not on the PATH.", "For --slurm, use a login node.")
        return
    try:
        chosen = dict.fromkeys(node.partition for node in partition_nodes(options))
        clusters = client.each_cluster(clusters_of(options))
        found = [row for cluster in clusters for row in client.partitions(cluster).items()]
    except client.SlurmError as error:
        remedy = "For --slurm, check SLURM_CONF, and check that the controller is up (`scontrol ping`)."
        yield Finding("slurm", "warning", f"Slurm does not answer: {str(error).rstrip('.')}.", remedy)
        return
    except UsageError as error:
        yield Finding("slurm", "warning", str(error), "Correct `partition` in benchsuite.toml.")
        return
    if not chosen:
        text = f"Slurm has no default partition among {', '.join(dict(found))}."
        yield Finding("slurm", "warning", text, "Give --partition, or set it in benchsuite.toml.")
    for name, (state, usable, total) in (row for row in found if row[0] in chosen):
        text = f"Slurm answers: partition {name} is {state}, and {usable} of its {total} node(s) take jobs."
        if state == "up" and usable:
            yield Finding("slurm", "ok", text)
        else:
            yield Finding("slurm", "warning", text, "Jobs would wait. See `sinfo -R`, or choose another --partition.")
