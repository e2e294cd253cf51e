"""Replays squeue's replies to the monitor, on a clock that the test moves."""

import time

import pytest
from reported import make_plan

from benchsuite.results.spec import RunSpec
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Axes, SlurmOptions
from benchsuite.sweep.slurm import backlog, client
from benchsuite.sweep.slurm.monitor import Monitor

HOUR = 3600


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """Takes (seconds, reason) pairs. Returns the error of the job's result, or None if the job was left alone."""
    folder = SweepFolder.create(tmp_path, make_plan(Axes(models=["resnet18"]), RunSpec(model=""), SlurmOptions()))
    folder.slurm.mkdir()
    backlog.write_arrays(folder, [backlog.Array(name="night", entries=[0], deadline=24 * HOUR, job_id="7")])
    monkeypatch.setattr(client, "local_cluster", lambda: "local")

    def run(polls, state="PENDING", partition="main", qos="normal"):
        monitor, programs = Monitor(folder), []
        for seconds, reason in polls:
            reply = f"night|N/A|7|{state}|{partition} {qos}|{reason}\n"
            monkeypatch.setattr(
                client, "_run", lambda program, *_, reply=reply, **__: programs.append(program) or reply
            )
            monkeypatch.setattr(time, "time", lambda seconds=seconds: seconds)
            monitor.look()
            monitor.judge()
        assert ("scancel" in programs) == bool(folder.finished())
        return folder.result(0).error if folder.finished() else None

    return run


@pytest.mark.parametrize(
    "reason",
    [
        "InvalidAccount",
        "InvalidQOS",
        "AccountNotAllowed",
        "QOSNotAllowed",
        "BadConstraints",
        "PartitionConfig",
        "PartitionDown",
        "QOSMaxJobsPerUserLimit",
        "QOSMaxNodePerUserLimit",
        "AssocGrpGRES",
        "JobHeldAdmin",
        "job requeued in held state",
        "ReqNodeNotAvail, UnavailableNodes:node[1-2]",
        "AReasonOfAFutureRelease",
    ],
)
def test_a_reason_that_proves_nothing_waits_for_the_deadline(replay, reason):
    assert replay([(0, reason), (HOUR, reason), (23 * HOUR, reason)]) is None
    assert replay([(25 * HOUR, reason)]).endswith(f"deadline. Slurm's reason: {reason}")


@pytest.mark.parametrize(
    "reason", ["PartitionTimeLimit", "QOSMaxWallDurationPerJobLimit", "AssocMaxGRESPerJob", "QOSMinGRES"]
)
def test_a_limit_is_final_only_if_it_lasts_and_the_job_has_no_other_place(replay, reason):
    lasting = [(0, reason), (HOUR, reason)]
    assert replay([(0, reason), (600, reason)]) is None
    assert replay([(0, reason), (600, "Priority"), (HOUR, reason)]) is None
    assert replay(lasting, partition="short,main") is None
    assert replay(lasting, qos="short,long") is None
    assert replay(lasting).endswith(f"can never start. Slurm's reason: {reason}")


@pytest.mark.parametrize("state", ["PENDING", "REQUEUE_HOLD"])
@pytest.mark.parametrize(
    "reason",
    [
        "launch failed requeued held",
        "launch_failed_requeued_held",
        "user env retrieval failed requeued held",
        "launch failure limit exceeded requeued held",
        "DependencyNeverSatisfied",
    ],
)
def test_a_job_that_slurm_has_given_up_ends_within_seconds(replay, state, reason):
    assert replay([(0, reason), (1, reason)], state) is None
    assert replay([(0, reason), (4, reason)], state).endswith(reason)
