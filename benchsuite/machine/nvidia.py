"""NVIDIA's GPUs, through nvidia-smi, so that asking needs no CUDA context."""

from functools import cache

from benchsuite.machine.commands import answer_of
from benchsuite.results.result import Gpu

# The bits of NVML's clock event reasons that mean that a busy GPU is being held back.
THROTTLE_REASONS = {0x04: "its power cap", 0x08: "a hardware slowdown", 0x60: "its temperature", 0x80: "a power brake"}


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


def gpu_warnings(uuid: str) -> list[str]:
    """To be asked while exactly one of our own processes holds the GPU."""
    warnings = []
    others = sum(row[0] == uuid for row in _query("compute-apps", "gpu_uuid,pid") or []) - 1
    if others > 0:
        warnings.append(f"{others} other process(es) held the GPU. Give the run a GPU of its own.")
    for its_uuid, mask in _query("gpu", "uuid,clocks_throttle_reasons.active") or []:
        if its_uuid == uuid and mask.startswith("0x"):
            causes = [cause for bits, cause in THROTTLE_REASONS.items() if int(mask, 16) & bits]
            warnings += (f"The GPU was throttled by {cause}." for cause in causes)
    return warnings
