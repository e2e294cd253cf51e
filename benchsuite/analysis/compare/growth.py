"""Whether a run needs more memory than another."""

from benchsuite.results.comparison import MemoryGrowth, Peak
from benchsuite.results.result import Result

# The least growth that is reported, as a share and in bytes. The resident size varies with the allocator. The other
# peaks count tensors, and are exact.
LEAST_RESIDENT = 0.10, 32 * 2**20
LEAST_EXACT = 0.0, 2**20


def _peaks(result: Result) -> dict[Peak, int]:
    memory = result.memory
    peaks: dict[Peak, int | None] = {
        "cpu_peak_bytes": memory.cpu_peak_bytes if memory else None,
        "device_peak_bytes": memory.device_peak_bytes if memory else None,
        "step_peak_bytes": result.profile.peak_bytes if result.profile else None,
    }
    return {name: size for name, size in peaks.items() if size is not None}


def memory_growth(old: Result, new: Result, threshold: float) -> list[MemoryGrowth]:
    found, after = [], _peaks(new)
    for name, before in _peaks(old).items():
        share, least_bytes = LEAST_RESIDENT if name == "cpu_peak_bytes" else LEAST_EXACT
        if name in after and after[name] - before >= max(least_bytes, max(share, threshold) * before):
            found.append(MemoryGrowth(name=name, old_bytes=before, new_bytes=after[name]))
    return found
