"""Submits one job array through submitit."""

import io
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError

from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import client, scripts
from benchsuite.sweep.slurm.job import run_job


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replace os.environ for a while, because submitit always passes it to sbatch."""
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def submit(folder: SweepFolder, name: str, options: Mapping[str, str], entries: list[int]) -> tuple[str, str]:
    """Return the array's id and its cluster."""

    def attempt(cluster: str) -> str:
        parameters = {key: value for key, value in options.items() if key != "clusters"} | client.reaching(cluster)
        # submitit prints sbatch's error, although a full queue is no error here.
        with (
            _environment(client.clean_environment([*parameters, "job-name", "output"])),
            redirect_stderr(io.StringIO()),
        ):
            executor = SlurmExecutor(folder.slurm, python=shlex.join(["bash", str(scripts.job_path(folder))]))
            executor.update_parameters(
                job_name=name,
                use_srun=False,  # One process needs no job step, and some sites refuse a step's request for the GPU.
                stderr_to_stdout=True,
                signal_delay_s=0,
                wckey=None,
                additional_parameters={key: value or True for key, value in parameters.items()},
            )
            try:
                jobs = executor.map_array(run_job, [str(folder.path)] * len(entries), entries)
            except (FailedJobError, FailedSubmissionError) as error:
                raise client.refusal("sbatch", str(error)) from None
        return jobs[0].job_id.partition("_")[0]

    clusters = options.get("clusters") or client.local_cluster()
    job_id = client.on_any_of(clusters, attempt)
    return job_id, _cluster_of(name, client.each_cluster(clusters))


def _cluster_of(name: str, clusters: list[str]) -> str:
    """submitit does not say which cluster took the array. If none lists it now, the monitor searches them all."""
    for cluster in clusters if len(clusters) > 1 else ():
        with suppress(client.SlurmError):
            if client.queue([name], cluster, os.getuid()):
                return cluster
    return ",".join(clusters)
