"""Queries GPUs with nvidia-smi. It needs no CUDA context, and can be killed if a broken GPU makes it hang."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from benchsuite.machine.commands import answer_of
from benchsuite.machine.finding import Finding
from benchsuite.results.result import Gpu

# Each cause of throttling, with its bits in NVML's clock event reasons and its remedy.
_THROTTLING = {
    "its power cap": (0x04, "For stable times, lock its clock lower with `nvidia-smi --lock-gpu-clocks`."),
    "a hardware slowdown": (0x08, "Check its cooling and its power supply."),
    "its temperature": (0x60, "Check its cooling."),
    "a power brake": (0x80, "Check its power supply."),
}
BUSY_PERCENT = 5
USE_IDLE_GPU = "Use a GPU that no other process uses."


def _query(kind: str, fields: str) -> list[list[str]] | None:
    answer = answer_of("nvidia-smi", f"--query-{kind}={fields}", "--format=csv,noheader,nounits")
    if answer is None:
        return None
    rows = [line.split(", ", fields.count(",")) for line in answer.splitlines()]
    return [row for row in rows if len(row) == fields.count(",") + 1]


@cache
def gpus() -> list[Gpu]:
    return [
        Gpu(name=name, uuid=uuid, driver=driver, memory_bytes=int(mib) * 2**20 if mib.isdigit() else None)
        for uuid, driver, mib, name in _query("gpu", "uuid,driver_version,memory.total,name") or []
    ]


def visible(env: Mapping[str, str] | None = None) -> list[Gpu]:
    """The GPUs and MIG instances that CUDA_VISIBLE_DEVICES selects, by index or by the start of the UUID."""
    chosen = {**os.environ, **(env or {})}.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return gpus()
    names = list(filter(None, map(str.strip, chosen.split(","))))
    whole = [gpu for at, gpu in enumerate(gpus()) if str(at) in names or gpu.uuid.startswith(tuple(names))]
    return whole + [_mig_instance(name) for name in names if name.startswith("MIG-") and gpus()]


def _mig_instance(uuid: str) -> Gpu:
    """`nvidia-smi -L` lists the instances of each GPU below it."""
    name, parent = "MIG instance", ""
    for line in (answer_of("nvidia-smi", "-L") or "").splitlines():
        if gpu := re.match(r"GPU \d+: (.*) \(UUID", line):
            parent = gpu[1]
        elif f"UUID: {uuid}" in line:
            name = f"{parent} MIG {line.split()[1]}"
    return Gpu(name=name, uuid=uuid, driver=gpus()[0].driver, memory_bytes=None)


def throttle_causes(bits: int) -> list[str]:
    return [cause for cause, (its_bits, _) in _THROTTLING.items() if bits & its_bits]


def throttling(causes: Iterable[str]) -> list[Finding]:
    return [
        Finding("throttling", "warning", f"The GPU was throttled by {cause}.", _THROTTLING[cause][1])
        for cause in causes
    ]


def _field(uuid: str, name: str) -> str:
    return next((value for its_uuid, value in _query("gpu", f"uuid,{name}") or [] if its_uuid == uuid), "")


def _process_count(uuid: str) -> int | None:
    rows = _query("compute-apps", "gpu_uuid,pid")
    return None if rows is None else sum(row[0] == uuid for row in rows)


def at_work(uuid: str) -> Iterator[Finding]:
    """Warns of other processes on the GPU. Call it while exactly one of our processes uses the GPU."""
    if (others := (_process_count(uuid) or 0) - 1) > 0:
        yield Finding("gpu", "warning", f"{others} other process(es) used the GPU.", USE_IDLE_GPU)


def at_rest(gpu: Gpu) -> Iterator[Finding]:
    """Checks that the GPU is idle. A container hides other processes, so this also reads the utilization."""
    name = f"{gpu.name} ({gpu.uuid[:12]})"
    others, percent = _process_count(gpu.uuid), _field(gpu.uuid, "utilization.gpu")
    if gpu.uuid.startswith("MIG-"):
        text = f"The {name} shares power and cooling with other instances. nvidia-smi does not list its processes."
        yield Finding("gpu", "unchecked", text, "For the most stable times, use a whole GPU.")
    elif others:
        yield Finding("gpu", "warning", f"{others} other process(es) are using the {name}.", USE_IDLE_GPU)
    elif percent.isdigit() and int(percent) > BUSY_PERCENT:
        yield Finding("gpu", "warning", f"The {name} is {percent}% busy with hidden processes.", USE_IDLE_GPU)
    elif others is None:
        yield Finding("gpu", "unchecked", f"nvidia-smi cannot list processes on the {name}.", "Ask the node's owner.")
    else:
        yield Finding("gpu", "ok", f"No process is using the {name}.")
