"""Refuses runs on several ranks that cannot work, before anything starts."""

from collections.abc import Iterable
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.machine import cgroup, nvidia
from benchsuite.machine.libraries import version_of
from benchsuite.results.spec import COLLECTIVES, RunSpec
from benchsuite.sweep.plan import Entry

# Ranks on the CPU can share cores, which is enough to try a job out. The run then has a warning.
MOST_RANKS_PER_CORE = 4


def _check_settings(spec: RunSpec) -> None:
    if spec.device not in ("cpu", "cuda"):
        raise UsageError(f"Ranks need -d cpu or -d cuda, not {spec.device}. CUDA_VISIBLE_DEVICES chooses their GPUs.")
    if spec.model == COLLECTIVES and spec.ranks == 1:
        raise UsageError("collectives needs at least 2 ranks.")
    if spec.kind == "model" and spec.model != COLLECTIVES and spec.test != "train":
        raise UsageError("--ranks is for -t train. In eval, the ranks would have nothing to exchange.")
    if spec.auto_batch or spec.accuracy:
        raise UsageError(f"{'--bs auto' if spec.auto_batch else '--accuracy'} cannot go with ranks. Use it without.")


def _check_machine(spec: RunSpec) -> None:
    ranks = spec.ranks_per_node
    if spec.nodes > 1:
        raise UsageError(f"--nodes {spec.nodes} needs a Slurm cluster. Use `run` or `ab` with --slurm.")
    # nvidia-smi cannot count AMD's GPUs. A rank that finds none says so.
    is_rocm = "rocm" in (version_of("torch") or "") or Path("/dev/kfd").exists()
    if spec.device == "cuda" and not is_rocm and ranks > (gpus := len(nvidia.visible(spec.env))):
        raise UsageError(f"{ranks} rank(s) need as many GPUs, and this machine shows {gpus}. Use fewer, or --slurm.")
    if spec.device == "cpu" and ranks > MOST_RANKS_PER_CORE * max(cores := cgroup.usable_cores(), 1):
        raise UsageError(
            f"{ranks:,} ranks are too many for {cores:g} core(s). The limit is {MOST_RANKS_PER_CORE} for each."
        )


def check_ranks(entries: Iterable[Entry], *, on_slurm: bool) -> None:
    """Slurm itself checks a job's request against its nodes."""
    for spec in (entry.spec for entry in entries if entry.spec.ranks):
        _check_settings(spec)
        if not on_slurm:
            _check_machine(spec)
