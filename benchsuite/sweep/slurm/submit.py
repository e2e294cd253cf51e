"""Submits entries as job arrays."""

import shlex
import sys
import time
from collections.abc import Sequence
from math import ceil
from pathlib import Path

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError

from benchsuite.errors import UsageError
from benchsuite.settings.durations import seconds_in
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import SlurmOptions
from benchsuite.sweep.slurm import client, job_arrays
from benchsuite.sweep.slurm.job import run_job
from benchsuite.sweep.slurm.job_arrays import Array
from benchsuite.sweep.slurm.requests import RESERVED, Request
from benchsuite.sweep.slurm.snapshot import take_snapshot


def check(requests: Sequence[Request], results_dir: Path) -> None:
    """Raise an error unless Slurm would accept every request. Nothing is submitted or written."""
    where = str(results_dir.absolute())
    if not where.isprintable() or "%" in where or "\\" in where or ":" in where:
        raise UsageError(f"Slurm jobs cannot use {where!r}: it contains %, \\, : or a control character.")
    for request in requests:
        client.check_request(request.options)


def submit(folder: SweepFolder, requests: Sequence[Request]) -> list[Array]:
    """Return the new arrays. If Slurm refuses one, the earlier ones continue, and the rest can be resumed."""
    options = folder.plan.slurm
    assert options is not None
    take_snapshot(folder)
    folder.slurm.mkdir(exist_ok=True)
    arrays = job_arrays.read(folder)
    earlier = len(arrays)
    limit = client.array_limit()
    deadline = time.time() + options.deadline_s
    for request in requests:
        for start in range(0, len(request.entries), limit):
            parameters = _parameters(request, options, after=arrays[-1] if len(arrays) > earlier else None)
            name = f"benchsuite-{folder.plan.id}-{len(arrays)}"
            array = Array(name=name, entries=request.entries[start : start + limit], deadline=deadline)
            arrays.append(array)
            job_arrays.write(folder, arrays)
            for index in array.entries:
                folder.set_aside(index)
            array.job_id = _submit_array(folder, array, parameters, options)
            job_arrays.write(folder, arrays)
    return arrays[earlier:]


def _parameters(request: Request, options: SlurmOptions, after: Array | None) -> dict[str, str]:
    # With --deadline, Slurm removes a job that has not started in time, even if benchsuite is not waiting.
    last_minute = ceil((options.deadline_s + (seconds_in(request.options["time"]) or 0)) / 60) + 1
    parameters = {"deadline": f"now+{last_minute}minutes"} | request.options
    if "no-requeue" not in parameters:
        parameters["requeue"] = ""
    if after and options.array_parallelism:
        # Slurm applies the limit to each array separately, so the arrays must run one after another.
        parameters["dependency"] = ",".join(filter(None, [parameters.get("dependency"), f"afterany:{after.job_id}"]))
    return parameters


def _submit_array(folder: SweepFolder, array: Array, parameters: dict[str, str], options: SlurmOptions) -> str:
    setup = [
        f'{{ :\n{line}\n}} || {{ echo "benchsuite: a --setup line failed" >&2; exit 1; }}' for line in options.setup
    ]
    setup.append(f'export PYTHONPATH={shlex.quote(str(folder.code))}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    with client.environment(client.clean_environment([*parameters, *RESERVED])):
        # -P keeps the working folder off sys.path. It may be the checkout, which would hide the snapshot.
        executor = SlurmExecutor(folder.slurm, python=f"{shlex.quote(sys.executable)} -P")
        executor.update_parameters(
            job_name=array.name,
            array_parallelism=options.array_parallelism or len(array.entries),
            setup=setup,
            use_srun=False,  # One process needs no job step, and some sites refuse a step's request for the GPU.
            stderr_to_stdout=True,
            signal_delay_s=0,
            wckey=None,
            additional_parameters={key: value or True for key, value in parameters.items()},
        )
        try:
            jobs = executor.map_array(run_job, [str(folder.path)] * len(array.entries), array.entries)
        except FailedJobError as error:
            cause = "; ".join(str(error).strip().splitlines())
            raise client.SlurmError(f"Slurm refused a job array: {cause}") from None
    return jobs[0].job_id.partition("_")[0]
