"""Calls Slurm's commands. A `cluster` argument is a cluster's name, or empty for the cluster of this host."""

import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchsuite.errors import BenchsuiteError

TIMEOUT_S = 60
DEFAULT_ARRAY_LIMIT = 1001
# These keep a command line within the system's limits.
MAX_ARRAY_SIZE, MAX_NAMES, MAX_IDS = 10_000, 500, 1000
FINAL_STATES = frozenset(
    ["BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"]
)
# Variables of a parent job or the user's shell that must not reach our commands and jobs.
_LEAKING = ("SLURM", "SRUN_", "SUBMITIT_", "SQUEUE_", "SINFO_", "SCANCEL_", "SACCT_", "SCONTROL_", "PMI_", "PMIX_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_OF_THE_ALLOCATION = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_ALWAYS_DROPPED = ("SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SBATCH_ERROR", "SBATCH_WAIT")
# SBATCH_ variables override a script's #SBATCH lines. Most have their option's name. These are the exceptions.
_VARIABLES = {
    "time": ["TIMELIMIT"],
    "mem": ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"],
    "requeue": ["REQUEUE", "NO_REQUEUE"],
}
# The limits of an association or a QoS, and then MaxJobCount.
_QUEUE_IS_FULL = re.compile(r"(Max|Grp)SubmitJob|temporarily unavailable|temporarily unable|job queue full")


class SlurmError(BenchsuiteError):
    """Slurm refused, or did not answer."""


class QueueFull(SlurmError):
    """Slurm takes no more jobs until some have ended."""


class Job(NamedTuple):
    """`has_choice` is true if the job may use one of several partitions or QoS. `reason` is then about only one."""

    job_id: str
    name: str
    task: int
    state: str
    reason: str
    cluster: str
    has_choice: bool = False

    @property
    def array_id(self) -> str:
        return self.job_id.partition("_")[0]

    @property
    def is_over(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def is_pending(self) -> bool:
        return self.state in ("PENDING", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")


def clean_environment(options: Collection[str] = ()) -> dict[str, str]:
    """This process's environment, without variables that would affect a new job or conflict with sbatch `options`."""
    dropped = {f"SBATCH_{name}" for key in options for name in _VARIABLES.get(key, [key.upper().replace("-", "_")])}
    dropped.update(_ALWAYS_DROPPED)
    if "SLURM_JOB_ID" in os.environ:
        dropped.update(_OF_THE_ALLOCATION)
    return {
        name: value
        for name, value in os.environ.items()
        if name in _NEEDED or not (name in dropped or name.startswith(_LEAKING))
    }


def reaching(cluster: str) -> dict[str, str]:
    """No option for this host's cluster, because --clusters needs slurmdbd, which not every cluster has."""
    return {"clusters": cluster} if cluster and cluster != local_cluster() else {}


def host_names(nodelist: str) -> list[str]:
    """The names in a list such as gpu[01-16]."""
    return _run("scontrol", "show", "hostnames", "--", nodelist).split()


def refusal(program: str, stderr: str) -> SlurmError:
    cause = "; ".join(dict.fromkeys(stderr.strip().splitlines())) or f"{program} failed"
    return (QueueFull if program == "sbatch" and _QUEUE_IS_FULL.search(cause) else SlurmError)(cause)


def _run(program: str, *arguments: str, cluster: str = "", options: Collection[str] = ()) -> str:
    try:
        done = subprocess.run(
            [program, *as_flags(reaching(cluster)), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=clean_environment(options),
            timeout=TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{program} did not answer within {TIMEOUT_S} s") from None
    except OSError as error:
        raise SlurmError(f"{program} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise refusal(program, done.stderr)
    return done.stdout


def require_slurm() -> None:
    missing = [name for name in ("sbatch", "squeue", "sinfo", "scancel", "scontrol", "srun") if not shutil.which(name)]
    if missing:
        raise SlurmError(f"Slurm is not on this host's PATH (no {missing[0]}). Use a login node, or drop --slurm.")


@cache
def _config(cluster: str, _file: str | None) -> str:
    """`_file` is SLURM_CONF, which decides what the local cluster is."""
    return _run("scontrol", "show", "config", cluster=cluster)


def local_cluster() -> str:
    name = re.search(r"^ClusterName\s*= (\S+)", _config("", os.environ.get("SLURM_CONF")), re.MULTILINE)
    return name[1] if name else ""


def each_cluster(clusters: str) -> list[str]:
    """The names in a value of --clusters."""
    if clusters == "all":
        return _run("sacctmgr", "-n", "-P", "show", "clusters", "format=cluster").split()
    return clusters.split(",")


def array_limit(clusters: str) -> int:
    config = "\n".join(_config(cluster, os.environ.get("SLURM_CONF")) for cluster in each_cluster(clusters))
    limits = [int(limit) for limit in re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE)]
    return max(min(*limits or [DEFAULT_ARRAY_LIMIT], MAX_ARRAY_SIZE), 1)


def show(*what: str, cluster: str = "") -> list[dict[str, str]]:
    """The records of `scontrol show`. A key's first value counts, because free text such as Reason comes last."""
    lines = _run("scontrol", "--all", "--oneliner", "show", *what, cluster=cluster).splitlines()
    return [dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line))) for line in lines]


def partitions(cluster: str = "") -> dict[str, tuple[str, int, int]]:
    """For each partition: its state, the number of allocated or idle nodes, and the total number of nodes."""
    listing = _run("sinfo", "-h", "-a", "-o", "%R|%a|%F", cluster=cluster)
    rows = re.findall(r"^(.+)\|(\w+)\|(\d+)/(\d+)/\d+/(\d+)", listing, re.MULTILINE)
    return {name: (state, int(allocated) + int(idle), int(total)) for name, state, allocated, idle, total in rows}


def as_flags(options: Mapping[str, str]) -> list[str]:
    return [f"--{key}={value}" if value else f"--{key}" for key, value in options.items()]


def on_any_of(clusters: str, attempt: Callable[[str], str]) -> str:
    """With several clusters, sbatch gives no cause, and refuses a job that one cluster alone would queue."""
    try:
        return attempt(clusters)
    except SlurmError as error:
        if "Can't run on any of the specified clusters" not in str(error):
            raise
    errors = []
    for cluster in each_cluster(clusters):
        try:
            return attempt(cluster)
        except SlurmError as error:
            errors.append(error)
    raise max(errors, key=lambda error: isinstance(error, QueueFull))


def _sbatch(options: Mapping[str, str], *arguments: str) -> str:
    flags = as_flags({"nodes": "1"} | {key: value for key, value in options.items() if key != "clusters"})
    return on_any_of(
        options.get("clusters", ""),
        lambda cluster: _run("sbatch", *flags, *arguments, cluster=cluster, options=options),
    )


def try_request(options: Mapping[str, str]) -> None:
    """Raise SlurmError if the nodes that are up could not run such a job. Nothing is submitted."""
    _sbatch(options, "--test-only", "--wrap=true")


def submit(options: Mapping[str, str], script: Path) -> tuple[str, str]:
    """Submit a script, and return the new job's id and its cluster."""
    reply = _sbatch(options, "--parsable", str(script))
    found = re.search(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?$", reply, re.MULTILINE)
    if not found:
        raise SlurmError(f"sbatch printed no job id: {reply.strip()[:300]!r}")
    return found[1], found[2] or local_cluster()


def queue(names: Collection[str], cluster: str, user: int) -> list[Job]:
    """The jobs with these names that slurmctld still knows. It calls squeue once."""
    named = ["-n", ",".join(names)] if len(names) <= MAX_NAMES else []
    columns = "%j|%K|%i|%T|%P %q|%r"
    listing = _run("squeue", "-h", "-r", "-a", "-u", str(user), "-t", "all", *named, "-o", columns, cluster=cluster)
    jobs = []
    for line in listing.splitlines():
        if line.count("|") >= 5:
            name, task, job_id, state, places, reason = line.split("|", 5)
            # A single job has no task id. Array tasks that were cancelled together may be listed as one range.
            if name in names and (task.isdigit() or "_" not in job_id):
                jobs.append(
                    Job(job_id, name, int(task) if task.isdigit() else 0, state, reason, cluster, "," in places)
                )
    return jobs


def has_jobs(clusters: str) -> bool:
    """Whether the user has any job in the queue."""
    return any(_run("squeue", "-h", "-a", "--me", "-o", "%i", cluster=one).strip() for one in each_cluster(clusters))


def accounted_states(job_ids: Iterable[str], cluster: str) -> dict[str, str]:
    """Final states from sacct, if the cluster has accounting. This is for jobs that squeue no longer lists."""
    try:
        listing = _run("sacct", "-n", "-X", "-P", "-o", "JobID,State", "-j", ",".join(job_ids), cluster=cluster)
    except SlurmError:
        return {}
    return dict(re.findall(r"^(\S+)\|([A-Z_]+)", listing, re.MULTILINE))


def start_after(job: Job, job_ids: Iterable[str]) -> None:
    """Let a pending job start as soon as these jobs have ended."""
    dependency = ",".join(f"afterany:{job_id}" for job_id in job_ids)
    _run("scontrol", "update", f"JobId={job.job_id}", f"Dependency={dependency}", "StartTime=now", cluster=job.cluster)


def cancel_jobs(jobs: Iterable[Job]) -> None:
    by_cluster = defaultdict(list)
    for job in jobs:
        by_cluster[job.cluster].append(job.job_id)
    for cluster, job_ids in by_cluster.items():
        for start in range(0, len(job_ids), MAX_IDS):
            _run("scancel", "--quiet", *job_ids[start : start + MAX_IDS], cluster=cluster)
