"""Stores a result that no worker measured: a profile from Python, or an imported trace."""

import platform
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING

from benchsuite.machine import host
from benchsuite.results import store
from benchsuite.results.result import Machine, Result, Timing, percentiles
from benchsuite.results.soundness import checked
from benchsuite.results.spec import RunSpec
from benchsuite.results.warnings import RunWarning, as_fields
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Entry, plan_of

if TYPE_CHECKING:
    from benchsuite.profiler.finished import Profile

PROFILED_STEPS = "These steps ran under the profiler, which slows them."


def timing_of(times_ms: list[float], batch_size: int | None) -> Timing:
    """Summarise the step times of one process. They give no interval."""
    samples_per_s = batch_size and 1000 * batch_size / fmean(times_ms)
    return Timing(
        median_ms=median(times_ms),
        mean_ms=fmean(times_ms),
        statistic="mean",
        **percentiles(times_ms),
        ci95_ms=None,
        samples_ms=[times_ms],
        device_median_ms=None,
        samples_per_s=samples_per_s,
        first_step_ms=None,
        build_ms=None,
        warmup_steps=[],
    )


def store_alone(result: Result, results_dir: Path) -> Path:
    """Store a result as a sweep of one run, so that every command finds it. Return its file."""
    plan = replace(plan_of([Entry(spec=result.spec, cpus=1, memory_gb=1, minutes=1)], None), tags=result.tags)
    folder = SweepFolder.create(results_dir, plan)
    folder.store(0, result)
    return folder.result_path(0)


def _machine(device: str) -> Machine:
    """Describe this machine. A profile that was made in Python has imported torch."""
    torch = sys.modules["torch"]
    return replace(
        host.describe({}, None),
        python=platform.python_version(),
        packages={"torch": str(torch.__version__)},
        threads=torch.get_num_threads(),
        device_name=torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
    )


def save(profile: "Profile", path: Path, name: str | None, batch_size: int | None) -> Path:
    record, root = profile._record, profile._record.layers[0]
    if not profile._step_times_ms:
        raise ValueError("this profile was loaded from a result, so it is saved already")
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise ValueError(f"batch_size must be a whole number above 0, not {batch_size!r}")
    spec = RunSpec(
        model=name or root.type,
        kind="profile",
        test="eval" if root.backward_ms is None and root.host_backward_ms is None else "train",
        device=record.device.partition(":")[0],
        batch_size=batch_size,
        precision=None,
        processes=1,
    )
    warnings = [RunWarning("profiled_steps", PROFILED_STEPS)] if record.clean_step_ms is None else []
    result = replace(
        store.new_result(spec, "ok").with_profile(record),
        timing=timing_of(profile._step_times_ms, batch_size),
        machine=_machine(record.device),
        **as_fields(warnings),
    )
    result = checked(result)
    if path.suffix != ".json":
        return store_alone(result, path)
    path.parent.mkdir(parents=True, exist_ok=True)
    store.write(path, result)
    return path
