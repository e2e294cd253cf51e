"""NVIDIA's GPUs, through nvidia-smi, so that asking needs no CUDA context."""

import os
from collections.abc import Iterator
from functools import cache

from benchsuite.machine.commands import answer_of
from benchsuite.machine.finding import Finding
from benchsuite.results.result import Gpu

# The bits of NVML's clock event reasons that mean that a busy GPU is being held back.
THROTTLED = {
    bits: Finding("throttling", "warning", f"The GPU was throttled by {cause}.", remedy)
    for bits, cause, remedy in (
        (0x04, "its power cap", "For steady figures, lock its clock lower with `nvidia-smi --lock-gpu-clocks`."),
        (0x08, "a hardware slowdown", "Have its cooling and its power supply checked."),
        (0x60, "its temperature", "Have its cooling checked."),
        (0x80, "a power brake", "Have its power supply checked."),
    )
}
BUSY_PERCENT = 5
ALONE = "Give the run a GPU of its own."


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


def visible() -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES leaves, by number or by the start of their UUID."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return gpus()
    names = list(filter(None, map(str.strip, chosen.split(","))))
    return [gpu for at, gpu in enumerate(gpus()) if str(at) in names or gpu.uuid.startswith(tuple(names))]


def _field(uuid: str, name: str) -> str:
    return next((value for its_uuid, value in _query("gpu", f"uuid,{name}") or [] if its_uuid == uuid), "")


def _holders(uuid: str) -> int | None:
    rows = _query("compute-apps", "gpu_uuid,pid")
    return None if rows is None else sum(row[0] == uuid for row in rows)


def at_work(uuid: str) -> Iterator[Finding]:
    """To be asked while exactly one of our own processes holds the GPU."""
    if (others := (_holders(uuid) or 0) - 1) > 0:
        yield Finding("gpu", "warning", f"{others} other process(es) held the GPU.", ALONE)
    if (mask := _field(uuid, "clocks_throttle_reasons.active")).startswith("0x"):
        yield from (finding for bits, finding in THROTTLED.items() if int(mask, 16) & bits)


def at_rest(gpu: Gpu) -> Iterator[Finding]:
    """While none of ours holds it. A container hides the processes of others, but not the work that they give it."""
    name, others, percent = f"{gpu.name} ({gpu.uuid[:12]})", _holders(gpu.uuid), _field(gpu.uuid, "utilization.gpu")
    if others:
        yield Finding("gpu", "warning", f"{others} other process(es) hold the {name}.", ALONE)
    elif percent.isdigit() and int(percent) > BUSY_PERCENT:
        yield Finding("gpu", "warning", f"The {name} is {percent}% busy, with processes that are not shown.", ALONE)
    elif others is None:
        yield Finding("gpu", "unchecked", f"nvidia-smi does not say who holds the {name}.", "Ask the node's owner.")
    else:
        yield Finding("gpu", "ok", f"No process holds the {name}.")
