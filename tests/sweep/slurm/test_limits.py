"""Submission limits and other clusters, on two real clusters that share their accounts."""

import pytest
from cluster import Cluster, why_not, without_torch, wrap
from commands import QUICK, until

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(bool(why_not()), reason=why_not() or "")]

RUN = ("run", "toys.py:fine", "--slurm", *QUICK, "--mem", "1G", "--cpus", "1", "-d", "cuda")


@pytest.fixture(scope="module")
def local():
    with Cluster(port=16847, extra="AccountingStorageEnforce=limits", accounting=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def other(local):
    with Cluster(
        port=16857, extra="PartitionName=elsewhere Nodes=ALL\nMaxJobCount=4\nMinJobAge=2", join=local
    ) as cluster:
        yield cluster


@pytest.fixture
def slurm(local, shell):
    with local.used_by(shell):
        yield local
    limit_to(local, -1)


def limit_to(slurm, jobs):
    slurm("sacctmgr", "-i", "modify", "user", "root", "where", "cluster=local", "set", f"MaxSubmitJobs={jobs}")
    shown = "MaxSubmitJobs=" + (f"{jobs}(" if jobs >= 0 else " ")
    until(
        lambda: (
            shown in slurm("scontrol", "show", "assoc_mgr", "flags=assoc", "users=root").partition("UserName=root")[2]
        )
    )


def jobs_that_stored(shell):
    return {result["machine"]["slurm"]["job_id"] for result in shell.results() if result["machine"]}


def reports(shell):
    return list(shell.folder.glob("results/*/report.html"))


def test_jobs_are_fed_in_as_others_end_also_by_resume(shell, command, slurm):
    limit_to(slurm, 2)
    printed = command(*RUN, "--bs", "1,2,3", *without_torch(shell), expect=1).stdout
    assert "Submitted 2 job(s)" in printed
    assert "1 more job(s) will be submitted as others end: sbatch: error: AssocMaxSubmitJobLimit" in printed
    first = jobs_that_stored(shell)
    command("resume", "latest", "--failed", expect=1)
    assert (len(first), len(jobs_that_stored(shell) - first)) == (3, 3)


@pytest.mark.parametrize(("limit", "sizes"), [(1, "1,2"), (2, "1,2,3")])
def test_after_no_wait_the_jobs_feed_the_queue_and_write_the_report(shell, command, slurm, limit, sizes):
    limit_to(slurm, limit)
    printed = command(*RUN, "--bs", sizes, *without_torch(shell), "--no-wait").stdout
    assert ("Waiting for room" in printed) == (limit == 1)
    until(lambda: not slurm.jobs())
    assert (len(jobs_that_stored(shell)), len(reports(shell))) == (limit + 1, 1)


def test_the_last_job_does_not_keep_the_only_place_that_a_run_has_just_left(shell, command, slurm):
    limit_to(slurm, 1)
    wait_for_room = 'until [ -z "$(squeue -h -t pending,running)" ]; do sleep 0.1; done'
    wrap(shell, "sbatch", f'[[ $* != *report.sh || -z $(ls results/*/slurm/*.out) ]] || {wait_for_room}\n$real "$@"')
    command(*RUN, "--bs", "1,2", *without_torch(shell), "--no-wait")
    until(lambda: not slurm.jobs(), 60)
    assert (len(jobs_that_stored(shell)), len(reports(shell))) == (2, 1)


def test_the_last_job_takes_over_from_jobs_that_were_killed(shell, command, slurm):
    limit_to(slurm, 3)
    command(*RUN, "--bs", "1,2,3", "--setup", "kill -KILL $$ $BASHPID", "--no-wait")
    until(lambda: not slurm.jobs())
    assert (shell.statuses(), len(reports(shell))) == (["crashed"] * 3, 1)


def test_cancel_also_ends_what_is_not_submitted_yet(shell, command, slurm):
    limit_to(slurm, 3)
    command(*RUN, "--bs", "1,2,3,4", "--sbatch", "hold", "--no-wait")
    assert "2 pending (JobHeldUser), 2 not queued\nIt is still running." in command("status", "latest").stdout
    command("cancel", "latest")
    assert (shell.statuses(), slurm.jobs()) == (["cancelled"] * 4, {})


def test_a_limit_that_other_jobs_fill_lasts_until_the_deadline_and_a_limit_of_0_is_refused(shell, command, slurm):
    limit_to(slurm, 1)
    job = slurm("sbatch", "--parsable", "--hold", "--wrap=true")
    command(*RUN, "--deadline", "5s", expect=1)
    (result,) = shell.results()
    assert (result["status"], "AssocMaxSubmitJobLimit" in result["error"]) == ("timeout", True)
    slurm("scancel", job)
    limit_to(slurm, 0)
    assert "Slurm refuses the request" in command(*RUN, expect=1).stderr


def test_array_parallelism_holds_for_jobs_that_are_fed_in(shell, command, slurm):
    limit_to(slurm, 3)
    counted = "echo 1 >> running; sleep 1; echo -1 >> running; false"
    command(*RUN, "--bs", "1,2,3,4,5", "--array-parallelism", "2", "--setup", counted, expect=1)
    steps = list(map(int, (shell.folder / "running").read_text().split()))
    assert (len(steps), max(sum(steps[:end]) for end in range(10))) == (10, 2)


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--sbatch", "clusters=other", "--partition", "elsewhere"], {}),
        (["--partition", "elsewhere"], {"SBATCH_CLUSTERS": "local,other,gone"}),
    ],
)
def test_jobs_are_followed_and_cancelled_on_another_cluster(shell, command, slurm, other, flags, env):
    until(lambda: not other("squeue", "-h", "-t", "all"))  # Jobs that have ended count for its MaxJobCount.
    command(*RUN, *flags, "--sbatch", "hold", "--no-wait", **env)
    assert (slurm.jobs(), len(other.jobs())) == ({}, 2)
    assert "1 pending (JobHeldUser)" in command("status", "latest").stdout
    command("cancel", "latest")
    assert (shell.statuses(), other.jobs()) == (["cancelled"], {})


def test_status_on_the_login_node_of_another_cluster(command, slurm, other):
    command(*RUN, "--sbatch", "hold", "--no-wait")
    assert "1 pending (JobHeldUser)" in command("status", "latest", SLURM_CONF=other.conf).stdout


def test_more_jobs_than_the_controller_of_another_cluster_holds(shell, command, slurm, other):
    command(*RUN, "--bs", "1,2,3,4", *without_torch(shell), "--sbatch", "clusters=other", expect=1)
    assert len(jobs_that_stored(shell)) == 4
