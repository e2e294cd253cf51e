"""Describes the machine, without torch."""

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from benchsuite.machine import cgroup, nvidia
from benchsuite.machine.commands import answer_of
from benchsuite.results.result import Machine, SlurmJob

CPUS = Path("/sys/devices/system/cpu")
# Only these variables are stored, because the environment also contains credentials and results get shared.
SPEED_VARIABLES = re.compile(
    r"""
    (OMP|MKL|OPENBLAS|NUMEXPR|VECLIB_MAXIMUM)_(NUM_)?THREADS | OMP_(PROC_BIND|PLACES|SCHEDULE|WAIT_POLICY|DYNAMIC)
    | GOMP_(CPU_AFFINITY|SPINCOUNT) | KMP_(AFFINITY|BLOCKTIME|HW_SUBSET) | MKL_(DYNAMIC|CBWR|ENABLE_INSTRUCTIONS)
    | (ONEDNN|DNNL)_(MAX_CPU_ISA|DEFAULT_FPMATH_MODE|PRIMITIVE_CACHE_CAPACITY) | OPENBLAS_CORETYPE
    | ATEN_CPU_CAPABILITY | THP_MEM_ALLOC_ENABLE | LD_PRELOAD | GLIBC_TUNABLES
    | MALLOC_(CONF|ARENA_MAX|TRIM_THRESHOLD_|MMAP_THRESHOLD_|MMAP_MAX_|TOP_PAD_)
    | CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|LAUNCH_BLOCKING|MODULE_LOADING|DEVICE_MAX_CONNECTIONS)
    | (HIP|ROCR)_VISIBLE_DEVICES | CUBLAS_WORKSPACE_CONFIG | NVIDIA_TF32_OVERRIDE
    | PYTORCH_(CUDA_|HIP_)?ALLOC_CONF | PYTORCH_(NO_CUDA_MEMORY_CACHING|ENABLE_MPS_FALLBACK|TUNABLEOP_ENABLED)
    | TORCH_(ALLOW_TF32_CUBLAS_OVERRIDE|CUDNN_V8_API_DISABLED|BLAS_PREFER_CUBLASLT|COMPILE_DISABLE)
    | (TORCH_)?NCCL_\w+ | TORCHDYNAMO_DISABLE | TORCHINDUCTOR_(MAX_AUTOTUNE|FREEZING|CPP_WRAPPER|COMPILE_THREADS)
    """,
    re.VERBOSE,
)


@cache
def cpu_name() -> str | None:
    """The first call takes about a second, because py-cpuinfo starts a process."""
    import cpuinfo

    name: str | None = cpuinfo.get_cpu_info().get("brand_raw")
    return name


def affinity() -> list[int] | None:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def of_each_core(name: str) -> list[str]:
    """The text of that sysfs file for each core that this process may use, where the file exists."""
    texts = []
    for core in affinity() or ():
        with suppress(OSError):
            texts.append((CPUS / f"cpu{core}" / name).read_text().strip())
    return texts


def usable_physical_cores() -> int | None:
    """The number of cores that have a hardware thread which this process may use. None if the system does not say."""
    siblings = of_each_core("topology/thread_siblings_list")
    return len(set(siblings)) if siblings and len(siblings) == len(affinity() or ()) else None


def memory_limit_bytes() -> int:
    """The machine's memory, or the lower limit of a container or a Slurm job."""
    env = os.environ
    per_cpu_mb = int(env.get("SLURM_MEM_PER_CPU", "0")) * int(env.get("SLURM_CPUS_ON_NODE", "0"))
    job_mb = int(env.get("SLURM_MEM_PER_NODE", "0")) or per_cpu_mb
    return min(filter(None, (psutil.virtual_memory().total, cgroup.memory_limit_bytes(), job_mb * 2**20)))


def free_memory_bytes() -> int:
    """The memory that a new process could use: the limit, minus what this process and its children use."""
    own = psutil.Process()
    held_bytes = 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            memory = process.memory_full_info()
            held_bytes += getattr(memory, "pss", memory.rss)  # Forks share most of their pages.
    return max(min(psutil.virtual_memory().available, memory_limit_bytes() - held_bytes), 0)


def git_commit(folder: Path) -> str | None:
    """The commit of the checkout that tracks `folder`, with `-dirty` after it if tracked files have changed."""
    git = ("git", "--no-optional-locks", "-C", str(folder))
    if not answer_of(*git, "ls-files", "--", "."):
        return None
    return answer_of(*git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")


def describe(env: Mapping[str, str], git_commit: str | None) -> Machine:
    """`env` has the extra environment variables of the workers."""
    memory = psutil.virtual_memory()
    return Machine(
        hostname=platform.node(),
        cpu=cpu_name(),
        physical_cores=psutil.cpu_count(logical=False),
        logical_cores=psutil.cpu_count(),
        affinity=affinity(),
        cpu_quota_cores=cgroup.cpu_quota_cores(),
        memory_bytes=memory.total,
        available_memory_bytes=memory.available,
        load=psutil.getloadavg()[0],
        os=platform.platform(),
        gpus=nvidia.gpus(),
        slurm=slurm_job(),
        env={name: value for name, value in {**os.environ, **env}.items() if SPEED_VARIABLES.fullmatch(name)},
        git_commit=git_commit,
    )


def slurm_job() -> SlurmJob | None:
    """The job that this process runs in, if any."""
    env = os.environ
    if "SLURM_JOB_ID" not in env:
        return None
    node = env.get("SLURMD_NODENAME")
    running = answer_of("squeue", "-h", "-a", "-t", "running", "-w", node, "-o", "%A") if node else None
    in_array = "SLURM_ARRAY_TASK_ID" in env
    cpus = env.get("SLURM_CPUS_PER_TASK") or env.get("SLURM_CPUS_ON_NODE")
    return SlurmJob(
        job_id=f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"],
        node=node,
        partition=env.get("SLURM_JOB_PARTITION"),
        cpus=int(cpus) if cpus else None,
        restarts=int(env.get("SLURM_RESTART_COUNT", "0")),
        shared_node=bool(set(running.split()) - {env["SLURM_JOB_ID"]}) if running else None,
    )
