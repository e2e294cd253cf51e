"""Submits a backlog as job arrays through submitit, as far as the submission limits allow."""

import io
import os
import re
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from math import ceil
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.slurm import backlog, client, scripts
from benchsuite.sweep.slurm.backlog import Array
from benchsuite.sweep.slurm.client import QueueFull, SlurmError
from benchsuite.sweep.slurm.monitor import Monitor
from benchsuite.sweep.slurm.nodes import Node
from benchsuite.sweep.slurm.requests import Request, fits, minutes_of

# `sbatch --test-only` fails with these, although sbatch would queue the job.
_NOT_NOW = re.compile(
    r"nodes are busy|node not available|in DOWN state|reservation (is in use|not usable now)|maintenance reservation"
    r"|Licenses currently unavailable"
)
# It fails with this both if no node could run the job, and if those that could are drained, down or reserved.
_NO_NODE = re.compile(r"(node|partition) configuration (is )?not available")
_LIMIT_OF_THE_USER = re.compile(r"AssocMaxSubmitJob|QOSMaxSubmitJobPerUser")


def check(requests: Sequence[Request], nodes: Sequence[Node], results_dir: Path) -> None:
    """Raise an error for a request that waiting cannot help. Slurm would leave some of them pending forever."""
    where = str(results_dir.absolute())
    if not where.isprintable() or "%" in where or "\\" in where or ":" in where:
        forbidden = "%, \\, :, a control character, or a byte that is not UTF-8"
        raise UsageError(f"Slurm jobs cannot use {where!r}: it contains {forbidden}.")
    for request in requests:
        try:
            client.try_request(request.options)
        except SlurmError as error:
            if not _waiting_may_help(request.options, error, nodes):
                flags = " ".join(client.as_flags(request.options))
                raise SlurmError(f"Slurm refuses the request ({flags}): {error}") from None


def _waiting_may_help(options: Mapping[str, str], error: SlurmError, nodes: Sequence[Node]) -> bool:
    if isinstance(error, QueueFull):
        if not _LIMIT_OF_THE_USER.search(str(error)) or client.has_jobs(options.get("clusters", "")):
            return True
        with suppress(SlurmError):  # The limit is 0, unless the user's last job has only just ended.
            client.try_request(options)
            return True
        return False
    fitting = [node for node in nodes if fits(options, node)]
    count = options.get("nodes", "")
    if count.isdecimal() and int(count) > len({node.name for node in fitting}):
        return False
    out_of_service = not all(node.takes_jobs for node in fitting)
    return bool(_NOT_NOW.search(str(error)) or (out_of_service and _NO_NODE.search(str(error))))


def deadline_option(deadline: float, options: Mapping[str, str]) -> dict[str, str]:
    """With this, Slurm removes a job that has not started by then, even if benchsuite is not waiting."""
    return {"deadline": f"now+{ceil(max(deadline - time.time(), 0) / 60) + minutes_of(options) + 1}minutes"}


def feed(monitor: Monitor) -> list[Array]:
    """Submit as much of the backlog as Slurm takes, and return the new arrays. The monitor must just have looked.

    The first feeding of a backlog raises SlurmError for a refusal other than a limit. Later ones leave it for the next.
    """
    todo, waiting = monitor.backlog, monitor.waiting()
    if not todo or not waiting or time.time() > todo.deadline:
        return []
    folder, first = monitor.folder, todo.refusal is None
    assert folder.plan.slurm is not None
    parallelism = folder.plan.slurm.array_parallelism
    # Arrays that wait for each other would run one by one if they were fed in one by one.
    room = len(waiting) if first or not parallelism else parallelism - len(monitor.unfinished_jobs())
    new: list[Array] = []
    for request in todo.requests:
        entries = [index for index in request.entries if index in waiting][: max(room, 0)]
        room -= len(entries)
        try:
            _feed_request(monitor, Request(request.options, entries), len(entries) if first else 1, new)
        except SlurmError as error:
            if first and not isinstance(error, QueueFull):
                raise SlurmError(f"Slurm refused a job array: {error}") from None
            if todo.refusal != str(error):
                todo.refusal = str(error)
                backlog.write(folder, todo)
            if isinstance(error, QueueFull):
                break
    if new:
        monitor.look()
    return new


def _feed_request(monitor: Monitor, request: Request, size: int, new: list[Array]) -> None:
    """Slurm does not say how many jobs it would take. So the size doubles until it refuses, and is then halved."""
    entries, growth = request.entries, 2
    while entries:
        size = min(size, len(entries), client.array_limit(request.options.get("clusters", "")))
        try:
            new.append(_submit_array(monitor, request.options, entries[:size], new))
        except QueueFull:
            if size == 1:
                raise
            size, growth = size // 2, 1
        else:
            entries, size = entries[size:], size * growth


def _submit_array(monitor: Monitor, requested: Mapping[str, str], entries: list[int], new: Sequence[Array]) -> Array:
    folder, todo = monitor.folder, monitor.backlog
    assert todo is not None
    name = f"benchsuite-{folder.plan.id}-{secrets.token_hex(3)}"
    options = deadline_option(todo.deadline, requested) | dict(requested)
    if "no-requeue" not in options:
        options["requeue"] = ""
    options |= _parallelism_options(folder, options, len(entries), [*monitor.unfinished_arrays(), *new])
    try:  # At MaxJobCount, a real submission would retry for minutes. A test answers at once.
        client.try_request(options)
    except QueueFull:
        raise
    except SlurmError:
        pass

    cluster = options.get("clusters") or client.local_cluster()
    array = Array(
        name=name, entries=entries, deadline=todo.deadline, cluster=cluster, user=os.getuid(), backlog=todo.id
    )
    monitor.add(array)
    array.job_id, array.cluster = _submit_with_submitit(folder, name, options, entries)
    backlog.write_arrays(folder, monitor.arrays)
    return array


def _parallelism_options(
    folder: SweepFolder, options: Mapping[str, str], size: int, earlier: Sequence[Array]
) -> dict[str, str]:
    """Slurm limits each array separately. So an array that could exceed the sweep's limit waits for the others."""
    assert folder.plan.slurm is not None
    most = folder.plan.slurm.array_parallelism
    added = {"array": f"0-{size - 1}" + (f"%{most}" if most else "")} if size > 1 else {}
    if most and earlier and size + len({index for one in earlier for index in one.entries} - folder.finished()) > most:
        cluster = earlier[-1].cluster
        after = [f"afterany:{array.job_id}" for array in earlier if array.cluster == cluster]
        added["dependency"] = ",".join(filter(None, [options.get("dependency"), *after]))
        if cluster:
            added["clusters"] = cluster
    return added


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


def _submit_with_submitit(
    folder: SweepFolder, name: str, options: Mapping[str, str], entries: list[int]
) -> tuple[str, str]:
    """Return the array's id and its cluster."""
    # These are slow to import, and only this function needs them.
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    from benchsuite.sweep.slurm.job import run_job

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
