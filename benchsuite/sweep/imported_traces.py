"""The result of a trace, or of a folder that has a trace for each rank."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.profiler.imported import reading
from benchsuite.profiler.imported.record import Imported, import_trace
from benchsuite.results import store
from benchsuite.results.modes import Distributed, Rank
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result
from benchsuite.results.soundness import checked
from benchsuite.results.spec import RunSpec
from benchsuite.results.warnings import RunWarning, as_fields
from benchsuite.runner.launch import straggler, summary
from benchsuite.runner.messages import RankSteps
from benchsuite.sweep.saved_profiles import timing_of


def _result(imported: Imported, name: str, batch_size: int | None, ranks: int | None = None) -> Result:
    spec = RunSpec(
        model=name,
        kind="trace",
        test="train" if imported.trains else "eval",
        device=imported.record.device,
        batch_size=batch_size,
        precision=None,
        processes=1,
        profile="operators",
        ranks=ranks,
    )
    result = replace(
        store.new_result(spec, "ok"),
        timing=timing_of(imported.times_ms, spec.global_batch_size),
        profile=imported.record,
        imported=imported.totals,
        **as_fields(RunWarning("trace", text) for text in imported.warnings),
    )
    return checked(result)


def of_file(path: Path, name: str, steps: int | None, batch_size: int | None) -> Result:
    return _result(import_trace(path, steps), name, batch_size)


def _files_by_rank(folder: Path) -> tuple[dict[int, Path], dict[str, Any]]:
    """Also returns torch's description of the job. Other JSON files, such as a model's config, are left out."""
    files: dict[int, Path] = {}
    jobs: dict[int, dict[str, Any]] = {}
    for path in sorted(path for pattern in ("*.json", "*.json.gz") for path in folder.rglob(pattern)):
        job = None if path.name.startswith(".") or not path.is_file() else reading.job_of(path)
        if isinstance(job, dict) and all(type(job.get(key)) is int for key in ("rank", "world_size")):
            if not 0 <= (rank := job["rank"]) < job["world_size"]:
                raise UsageError(f"{path} says that it is of rank {rank}, in a job of {job['world_size']} ranks.")
            if rank in files:
                raise UsageError(f"Both {files[rank]} and {path} are of rank {rank}. Keep one trace for each rank.")
            files[rank], jobs[job["world_size"]] = path, job
    if not files:
        raise UsageError(f"{folder} has no trace of a rank in a distributed job. For any other trace, name its file.")
    if len(jobs) > 1:
        raise UsageError(f"{folder} has traces of different jobs, with {' and '.join(map(str, jobs))} ranks.")
    return dict(sorted(files.items())), next(iter(jobs.values()))


def _parts_ms(record: ProfileRecord) -> Iterator[tuple[str, float]]:
    yield from ((layer.path, layer.self_ms) for layer in record.layers if layer.self_ms)
    named = {"(data)": record.data_ms, "(loss)": record.loss_ms, "(optimizer)": record.optimizer_ms}
    yield from ((name, ms) for name, ms in named.items() if ms)


def of_folder(folder: Path, name: str, steps: int | None, batch_size: int | None) -> Result:
    """The profile is that of the lowest rank."""
    # torch's handler for TensorBoard writes a folder even for one process.
    if len(traces := list(folder.rglob("*.pt.trace.json*"))) == 1 and not reading.job_of(traces[0]):
        return of_file(traces[0], name, steps, batch_size)
    files, job = _files_by_rank(folder)
    first, ranks, each = None, [], []
    for rank, path in files.items():
        imported = import_trace(path, steps, of_rank=True)
        first = first or imported
        if imported.record.steps != first.record.steps:
            counts = f"{first.totals.file} has {first.record.steps}, and {path} has {imported.record.steps}"
            raise UsageError(f"The ranks must have the same steps, but {counts}.")
        ranks.append(Rank(rank=rank, hostname=imported.host, device_name=imported.totals.device_name))
        each.append(RankSteps(imported.times_ms, imported.exposed_ms, dict(_parts_ms(imported.record))))
    assert first is not None
    if len({len(one.step_ms) for one in each}) > 1:  # On some rank, the steps overlap and have only a mean.
        each = [replace(one, step_ms=_mean(one.step_ms), exposed_ms=_mean(one.exposed_ms)) for one in each]
    distributed = Distributed(parallel=None, backend=str(job["backend"]) if "backend" in job else None, ranks=ranks)
    warnings = list(first.warnings)
    if len(files) < job["world_size"]:
        warnings.append(f"Only {len(files):,} of {job['world_size']:,} ranks have a trace. They may wait for others.")
    if not all(one.exposed_ms for one in each):
        warnings.append("Some rank's trace has no collective of NCCL or gloo, so the ranks were not compared.")
    else:
        distributed = straggler.with_split(distributed, [each])
        warnings += straggler.limits([each])
    first = replace(first, times_ms=summary.steps_ms([one.step_ms for one in each]), warnings=warnings)
    return replace(_result(first, name, batch_size, job["world_size"]), distributed=distributed)


def _mean(values: list[float]) -> list[float]:
    return [sum(values) / len(values)] if values else []
