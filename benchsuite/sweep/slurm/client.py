"""Calls Slurm's commands. Job states come from squeue, because submitit's can hang or be wrong for a killed job."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from benchsuite.errors import BenchsuiteError

TIMEOUT_S = 60
DEFAULT_ARRAY_LIMIT = 1001
FINAL_STATES = frozenset(
    ["BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"]
)
# Variables of a parent job or the user's shell that must not reach our commands and jobs.
_LEAKING = ("SLURM", "SRUN_", "SUBMITIT_", "SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_", "PMI_", "PMIX_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_OF_THE_ALLOCATION = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
# SBATCH_ variables override a script's #SBATCH lines. Most have their option's name. These are the exceptions.
_VARIABLES = {
    "time": ["TIMELIMIT"],
    "mem": ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"],
    "array": ["ARRAY_INX"],
    "requeue": ["REQUEUE", "NO_REQUEUE"],
}


class SlurmError(BenchsuiteError):
    """Slurm refused, or did not answer."""


class Job(NamedTuple):
    job_id: str
    state: str
    reason: str

    @property
    def is_over(self) -> bool:
        return self.state in FINAL_STATES


class Node(NamedTuple):
    """A kind of node in a partition. `time_limit` is as Slurm prints it."""

    partition: str
    is_default: bool
    cpus: int
    memory_mb: int
    time_limit: str
    has_gpus: bool


def clean_environment(options: Iterable[str] = ()) -> dict[str, str]:
    """This process's environment, without variables that would affect a new job or override the sbatch `options`."""
    dropped = {f"SBATCH_{name}" for key in options for name in _VARIABLES.get(key, [key.upper().replace("-", "_")])}
    if "SLURM_JOB_ID" in os.environ:
        dropped.update(_OF_THE_ALLOCATION)
    return {
        name: value
        for name, value in os.environ.items()
        if name in _NEEDED or not (name in dropped or name.startswith(_LEAKING))
    }


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replace os.environ for a while, because submitit always passes it to sbatch."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _run(*command: str, options: Iterable[str] = ()) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=clean_environment(options),
            timeout=TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer within {TIMEOUT_S} s") from None
    except OSError as error:
        raise SlurmError(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise SlurmError("; ".join(dict.fromkeys(done.stderr.strip().splitlines())) or f"{command[0]} failed")
    return done.stdout


def require_slurm() -> None:
    missing = [name for name in ("sbatch", "squeue", "sinfo", "scancel", "scontrol", "srun") if not shutil.which(name)]
    if missing:
        raise SlurmError(f"Slurm is not on this host's PATH (no {missing[0]}). Use a login node, or drop --slurm.")


def nodes() -> list[Node]:
    found = []
    for line in _run("sinfo", "-h", "-a", "-e", "-o", "%P|%c|%m|%l|%G").splitlines():
        partition, cpus, memory_mb, time_limit, resources = line.split("|", 4)
        sizes = int(cpus.rstrip("+")), int(memory_mb.rstrip("+"))
        found.append(Node(partition.rstrip("*"), partition.endswith("*"), *sizes, time_limit, "gpu" in resources))
    return found


def partitions() -> dict[str, tuple[str, int, int]]:
    """For each partition: its state, the number of allocated or idle nodes, and the total number of nodes."""
    rows = re.findall(r"^(.+)\|(\w+)\|(\d+)/(\d+)/\d+/(\d+)", _run("sinfo", "-h", "-a", "-o", "%R|%a|%F"), re.MULTILINE)
    return {name: (state, int(allocated) + int(idle), int(total)) for name, state, allocated, idle, total in rows}


def array_limit() -> int:
    config = _run("scontrol", "show", "config")
    limits = [int(limit) for limit in re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE)]
    return max(min(limits, default=DEFAULT_ARRAY_LIMIT), 1)


def as_flags(options: Mapping[str, str]) -> list[str]:
    return [f"--{key}={value}" if value else f"--{key}" for key, value in options.items()]


def check_request(options: Mapping[str, str]) -> None:
    """Slurm accepts some impossible requests and leaves them pending forever. --test-only rejects them."""
    flags = as_flags(options)
    try:
        _run("sbatch", "--test-only", *flags, "--wrap=true", options=options)
    except SlurmError as error:
        raise SlurmError(f"Slurm refuses the request ({' '.join(flags)}): {error}") from None


def queue(names: Sequence[str]) -> dict[tuple[str, int], Job]:
    """The jobs with these names that slurmctld still knows, by name and array task id. It calls squeue once."""
    if not names:
        return {}
    jobs = {}
    listing = _run("squeue", "-h", "-r", "-a", "--me", "-t", "all", "-n", ",".join(names), "-o", "%j|%K|%i|%T|%r")
    for line in listing.splitlines():
        if line.count("|") >= 4:
            name, task, job_id, state, reason = line.split("|", 4)
            # A single job has no task id. Array tasks that were cancelled together may be listed as one range.
            if task.isdigit() or "_" not in job_id:
                jobs[name, int(task) if task.isdigit() else 0] = Job(job_id, state, reason)
    return jobs


def accounted_states(job_ids: Iterable[str]) -> dict[str, str]:
    """Final states from sacct, if the cluster has accounting. This is for jobs that squeue no longer lists."""
    try:
        listing = _run("sacct", "-n", "-X", "-P", "-o", "JobID,State", "-j", ",".join(job_ids))
    except SlurmError:
        return {}
    return dict(re.findall(r"^(\S+)\|([A-Z_]+)", listing, re.MULTILINE))


def cancel_jobs(job_ids: Sequence[str]) -> None:
    for start in range(0, len(job_ids), 1000):
        _run("scancel", *job_ids[start : start + 1000])


def cancel_named(names: Iterable[str]) -> None:
    for name in names:
        _run("scancel", f"--user={os.getuid()}", f"--name={name}")
