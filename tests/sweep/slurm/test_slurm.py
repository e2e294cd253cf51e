"""Sweeps on a real, private Slurm cluster: two nodes with four CPUs and two pretend GPUs each."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from cluster import Cluster, why_not, without_torch, wrap
from commands import QUICK, ROOT, WRITES, finish, private_zoo, until
from repositories import NET, SHORT
from training_scripts import training

from benchsuite.doctor import checks
from benchsuite.sweep.plan import SlurmOptions

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(bool(why_not()), reason=why_not() or "")]

SLURM = ("--slurm", *QUICK, *WRITES, "--mem", "2G")
EXTRA = "MaxArraySize=3\nPartitionName=short Nodes=ALL MaxTime=5\nPartitionName=closed Nodes=ALL State=DOWN"


@pytest.fixture(scope="module")
def plain():
    """Without accounting, and with a controller that forgets jobs within seconds."""
    with Cluster(port=16817, extra=f"{EXTRA}\nMinJobAge=2") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def accounting():
    with Cluster(port=16827, extra=EXTRA, accounting=True) as cluster:
        yield cluster


@pytest.fixture
def slurm(request, shell):
    shell.env["OMP_WAIT_POLICY"] = "passive"  # The nodes share this host's cores, which spinning threads would waste.
    with request.getfixturevalue(getattr(request, "param", "plain")).used_by(shell) as cluster:
        yield cluster


either = pytest.mark.parametrize("slurm", ["plain", "accounting"], indirect=True)


def test_with_no_flag_it_works_and_spreads_over_the_nodes(shell, slurm):
    printed = shell("run", "gin", "-t", "eval,train", "--slurm", *QUICK[:-1], "--json", "out.json").stdout
    assert "Add -d cuda" in printed.splitlines()[0] and "Plan: 2 run(s) on Slurm" in printed
    assert "2 job(s) with --cpus-per-task=4 --time=10 --mem=4096M" in printed
    assert "partition main has GPUs" in printed
    results = shell.results()
    assert json.loads((shell.folder / "out.json").read_text()) == results
    jobs = [result["machine"]["slurm"] for result in results]
    assert sorted((job["node"], job["partition"], job["shared_node"]) for job in jobs) == [
        ("node1", "main", False),
        ("node2", "main", False),
    ]
    assert [job["job_id"][-2:] for job in jobs] == ["_0", "_1"]
    assert all(result["status"] == "ok" and result["profile"] for result in results)
    assert slurm.jobs() == {}


def test_tune_is_one_job_whose_answer_is_printed_and_written(shell, slurm):
    (shell.folder / "train.py").write_text(training(ms=8, batches="DataLoader(Samples(2), 4)"))
    flags = "--slurm", "--mem", "2G", "--threads", "1", "--budget", "100s", "--env", "TORCHDYNAMO_DISABLE=1"
    printed = shell("tune", "train.py", *flags, "--json", "out.json").stdout
    [result] = shell.results()
    assert json.loads((shell.folder / "out.json").read_text()) == result["tuning"] and result["machine"]["slurm"]
    assert "Tuned train.py" in printed and any(each["speedup"] for each in result["tuning"]["tried"])


def test_the_baseline_is_compared_by_whoever_sees_the_sweep_end(shell, command, slurm):
    night = ("run", "toys.py:naps", *SLURM, "--baseline", "latest")
    assert "1 added" in command(*night).stdout
    (shell.folder / "NAP_MS").write_text("no number")
    command(*night, "--no-wait")
    until(lambda: len(shell.results()) == 2 and not slurm.jobs())
    tonight = max(shell.folder.glob("results/2*"))
    assert "could not convert string to float" in (tonight / "report.html").read_text()
    assert "1 broken" in (tonight / "comparison.md").read_text()
    assert "1 broken" in command("status", "latest", expect=3).stdout


def test_the_doctor_says_whether_jobs_would_start(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.conf)
    found = [checks.check_slurm(SlurmOptions(partition=name)) for name in (None, "closed", "mian")]
    usual, closed, misspelt = ((finding.level, finding.text) for [finding] in found)
    assert usual == ("ok", "Slurm answers: partition main is up, and 2 of its 2 node(s) take jobs.")
    assert (closed[0], "is down" in closed[1], misspelt[0], "mean main" in misspelt[1]) == ("warning", True) * 2


def test_a_gpu_request_site_defaults_set_up_lines_and_a_shared_node(shell, command, slurm):
    (shell.folder / "benchsuite.toml").write_text(
        'partition = "urgent"\n[slurm]\ncpus = 1\nsetup = ["export OMP_PLACES=cores"]'
    )
    slurm("sbatch", "-p", "urgent", "-w", "node2", "-o", os.devnull, "--wrap=sleep 300")
    comment = 'it\'s $(touch pwned) "a" `b`; c'
    flags = ["-d", "cuda,cpu", "--sbatch", "nodelist=node2", "--sbatch", f"comment={comment}", "--no-wait"]
    command("run", "toys.py:waits", *SLURM, *flags, SBATCH_PARTITION="closed")
    shell.reached("waiting")
    assert comment in slurm("squeue", "-h", "-o", "%k")
    (shell.folder / "go").touch()
    until(lambda: len(shell.results()) == 2)
    on_gpu, on_cpu = (result["machine"] for result in shell.results())
    assert (on_gpu["env"]["CUDA_VISIBLE_DEVICES"], on_cpu["env"]["OMP_PLACES"]) == ("0", "cores")
    assert (on_cpu["threads"], on_cpu["slurm"]["partition"], on_cpu["slurm"]["shared_node"]) == (1, "urgent", True)
    assert any("shared the node" in warning for warning in shell.results()[1]["warnings"])
    assert not (shell.folder / "pwned").exists()
    # The GPUs are pretend ones. A job that cannot use the GPU it was given must not pass the night unnoticed.
    command("status", "latest", expect=0 if on_gpu["device_name"] else 1)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--partition", "mian"], 2, "Did you mean main"),
        (["--cpus", "99"], 1, "Slurm refuses"),
        (["--gpus", "3"], 1, "Slurm refuses"),
        (["--sbatch", "nodes=3"], 1, "Slurm refuses"),
        (["--sbatch", "no-such-option"], 1, "no-such-option"),
        (["--partition", "short", "--time", "1h"], 2, "time limit"),
        (["--results-dir", "100%j"], 2, "cannot use"),
    ],
)
def test_an_impossible_request_is_refused_at_submission(shell, command, slurm, flags, status, message):
    assert message in command("run", "toys.py:fine", *SLURM, *flags, expect=status).stderr
    assert (slurm.jobs(), (shell.folder / "results").exists()) == ({}, False)


def test_defaults_are_cut_down_to_the_partition_whose_nodes_are_read_once(shell, command, slurm):
    wrap(shell, "scontrol", f'echo "$*" >> {shell.folder}/calls; exec $real "$@"')
    printed = command("run", "hf_Bert", "--bs", "64", "--slurm", "--partition", "short", "--dry-run").stdout
    assert "--time=5 --mem=16384M" in printed and "Add -d cuda" in printed
    assert (shell.folder / "calls").read_text().count("show nodes") == 1


@either
def test_sigkill_and_scancel_of_one_pending_element(shell, slurm):
    sweep = shell.start("run", "toys.py:waits", "toys.py:fine", "toys.py:plain", *SLURM, "--array-parallelism", "1")
    worker = psutil.Process(shell.reached("waiting"))
    slurm("scancel", next(job for job in slurm.jobs() if job.endswith("_1")))
    worker.parent().parent().kill()
    finish(sweep, 1)
    killed, cancelled, _ = shell.results()
    assert shell.statuses() == ["crashed", "cancelled", "ok"]
    assert killed["machine"]["slurm"]["job_id"].endswith("_0")
    assert os.path.exists(re.search(r"\(log: (.*)\)", killed["error"])[1])  # noqa: PTH110
    assert (cancelled["machine"], cancelled["timing"]) == (None, None)


def test_a_preempted_job_is_requeued_and_yields_one_result(shell, slurm):
    sweep = shell.start("run", "toys.py:waits", *SLURM)
    worker = shell.reached("waiting")
    [job] = slurm.jobs()
    slurm("sbatch", "-p", "urgent", "-N", "2", "--exclusive", "-o", os.devnull, "--wrap=sleep 2")
    until(lambda: not psutil.pid_exists(worker) and slurm.jobs() == {job: "PENDING"})
    (shell.folder / "go").touch()
    slurm("scontrol", "update", f"job={job}", "StartTime=now")  # A requeued job would wait for 10 s.
    finish(sweep)
    (result,) = shell.results()
    assert (result["status"], result["machine"]["slurm"]["restarts"]) == ("ok", 1)


def test_the_time_limit_with_no_one_watching(shell, command, plain, accounting):
    """Slurm looks at the time limits every 30 s, so both clusters wait at once."""
    with plain.used_by(shell), accounting.used_by(shell):
        sweeps = {}
        for slurm in (plain, accounting):
            command("run", "toys.py:waits", *SLURM, "--no-wait", SLURM_CONF=slurm.conf)
            shell.reached("waiting")
            (shell.folder / "waiting").unlink()
            [sweeps[slurm]] = set(shell.folder.glob("results/2*")) - set(sweeps.values())
            assert "1 running" in command("status", sweeps[slurm], SLURM_CONF=slurm.conf).stdout
            # Slurm's shortest limit is a minute. Moving the job's end forward brings the same fate sooner.
            slurm("scontrol", "update", f"job={next(iter(slurm.runs()))}", "EndTime=now+2seconds")
        until(lambda: not (plain.jobs() or accounting.jobs()))
        for slurm, sweep in sweeps.items():
            assert "reached its time limit" in command("status", sweep, expect=1, SLURM_CONF=slurm.conf).stdout
    assert shell.statuses() == ["timeout"] * 2


@either
def test_a_job_that_slurm_has_forgotten_still_gets_its_cause(shell, command, slurm):
    command("run", "toys.py:waits", *SLURM, "--no-wait")
    shell.reached("waiting")
    [job] = slurm.runs()
    slurm("scancel", "--me")
    until(lambda: not slurm.jobs())
    if slurm.has_accounting:  # The accounts are written in the background.
        until(lambda: "CANCELLED" in slurm("sacct", "-n", "-X", "-o", "State", "-j", job))
    wrap(shell, "squeue", "true")
    command("status", "latest", expect=1)
    assert shell.statuses() == ["cancelled"]


def test_the_controller_down_for_a_while(shell, slurm):
    # squeue would try to connect for 10 s.
    (impatient := shell.folder / "slurm.conf").write_text(f"Include {slurm.conf}\nMessageTimeout=2\n")
    down = shell.folder / "down"
    wrap(shell, "squeue", f'[ ! -e {down} ] || export SLURM_CONF={impatient}; exec $real "$@"')
    sweep = shell.start("run", "toys.py:waits", "toys.py:fine", *SLURM, "--array-parallelism", "1")
    shell.reached("waiting")
    down.touch()
    with slurm.controller_down():
        while "Slurm does not answer" not in (line := sweep.stdout.readline()):
            assert line
        assert shell.results() == []
    down.unlink()
    (shell.folder / "go").touch()
    finish(sweep)
    assert shell.statuses() == ["ok", "ok"]


def test_the_submitter_killed_and_the_sweep_resumed(shell, slurm):
    sweep = shell.start("run", "toys.py:waits", "toys.py:fine", *SLURM, "--array-parallelism", "1")
    shell.reached("waiting")
    sweep.send_signal(signal.SIGKILL)
    running, pending = sorted(slurm.jobs())
    slurm("scancel", pending)
    resumed = shell.start("resume", "latest")
    while "Submitted 1 job(s)" not in (line := resumed.stdout.readline()):
        assert line
    (shell.folder / "go").touch()
    finish(resumed)
    assert (shell.statuses(), shell.results()[0]["machine"]["slurm"]["job_id"]) == (["ok", "ok"], running)


def test_two_sweeps_in_one_folder_one_submitted_from_inside_an_array_job(shell, slurm):
    command = [sys.executable, str(ROOT / "run.py"), "toys.py:plain", *SLURM, "--cpus", "2"]
    inside = ["--array=1", "-c", "1", "--gres=gpu:1", "-o", "outer.log", f"--wrap={shlex.join(command)} && touch done"]
    subprocess.run(["sbatch", *inside], cwd=shell.folder, env=os.environ | shell.env, check=True)
    shell("run", "toys.py:fine", *SLURM, "--cpus", "2")
    until(lambda: not slurm.jobs())
    assert (shell.folder / "done").exists(), (shell.folder / "outer.log").read_text()
    results = {result["spec"]["model"]: result for result in shell.results()}
    assert (sorted(results), shell.statuses()) == (["toys.py:fine", "toys.py:plain"], ["ok", "ok"])
    inner = results["toys.py:plain"]["machine"]
    assert ("_" in inner["slurm"]["job_id"], inner["slurm"]["cpus"]) == (False, 2)
    assert "CUDA_VISIBLE_DEVICES" not in inner["env"]


def test_jobs_run_the_code_as_it_was_submitted(shell, slurm):
    shell.root = shell.folder
    for name in ("benchsuite", "models"):
        shutil.copytree(ROOT / name, shell.folder / name)
    (shell.folder / "mine.py").write_text("from toys import fine")
    shell("run", "mine.py:fine", *SLURM, "--no-wait", "--sbatch", "hold", "--results-dir", "it's a night")
    for name in ("mine.py", "toys.py", "benchsuite/runner/worker/main.py", "benchsuite/sweep/entry.py"):
        (shell.folder / name).write_text("raise SystemExit('pulled')")
    slurm("scontrol", "release", *slurm.runs())
    until(lambda: not slurm.jobs())
    assert list(shell.folder.glob("it's a night/*/report.html"))
    (result,) = shell.folder.glob("it's a night/*/*.json")
    assert json.loads(result.read_text())["status"] == "ok"


def test_a_private_zoo_is_snapshot_and_what_no_node_could_hold_is_not_submitted(shell, slurm):
    model = private_zoo(shell.folder)
    with (model / "metadata.toml").open("a") as metadata:
        metadata.write("memory_gb = { train = 17, eval = 1 }")
    flags = "--models-dir", "mine", "--slurm", *QUICK, "--no-wait", "--sbatch", "hold"
    shell("run", "mlp", "-t", "eval,train", *flags)
    (job,) = slurm.runs()
    shutil.rmtree(model.parent)
    slurm("scontrol", "release", job)
    until(lambda: not slurm.jobs())
    shell("status", "latest")
    assert shell.statuses() == ["ok", "unsupported"]
    assert shell.results()[1]["error"] == "mlp needs 17 GiB to train, and the largest node has 16 GiB."


def test_another_torch_than_was_planned_fails_and_says_so(shell, command, slurm):
    done = command("run", "toys.py:fine", *SLURM, *without_torch(shell), expect=1)
    assert "but this run found 1.13.0" in done.stderr


def test_a_failing_set_up_line(command, slurm):
    assert (
        "a --setup line failed"
        in command("run", "toys.py:fine", *SLURM, "--setup", "# a comment", "--setup", "false", expect=1).stderr
    )


def test_a_failed_result_is_kept_until_its_new_job_is_accepted(shell, command, slurm):
    command("run", "toys.py:fine", *SLURM, "--partition", "short", "--setup", "test -e go", expect=1)
    before = shell.results()
    slurm("scontrol", "update", "partition=short", "state=drain")
    assert "Slurm refuses" in command("resume", "latest", "--failed", expect=1).stderr
    slurm("scontrol", "update", "partition=short", "state=up")
    assert shell.results() == before
    (shell.folder / "go").touch()
    command("resume", "latest", "--failed")
    assert shell.statuses() == ["ok"]


def test_runs_stop_themselves_just_before_the_time_limit(shell, command, slurm):
    names = "toys.py:hangs", "toys.py:stalls_under_the_profiler"
    # Slurm's shortest limit is a minute. The jobs are told that only half of it is left.
    wrap(shell, "squeue", '[[ $* == *%L ]] || exec $real "$@"; $real "$@" | sed -E "s/^(1:00|0:[3-5].)$/0:30/"')
    command("run", *names, "--slurm", *QUICK[:-1], "--cpus", "1", "--time", "1", expect=1)
    hung, stalled = shell.results()
    assert (hung["status"], "job's time limit" in hung["error"]) == ("timeout", True)
    assert (stalled["status"], stalled["profile"], len(stalled["timing"]["samples_ms"][0])) == ("ok", None, 2)


def test_jobs_that_wait_are_reported_with_the_reason_and_given_up_at_the_deadline(shell, command, slurm):
    done = command("run", "toys.py:fine", "--bs", "1,2", *SLURM, "--sbatch", "hold", "--deadline", "20s", expect=1)
    assert "2 job(s) pending. Slurm's reason: JobHeldUser" in done.stdout
    assert all("deadline. Slurm's reason: JobHeldUser" in result["error"] for result in shell.results())
    assert (shell.statuses(), slurm.jobs()) == (["timeout"] * 2, {})


def test_a_job_that_can_never_start(shell, slurm):
    failing = slurm("sbatch", "--parsable", "--hold", "-o", os.devnull, "--wrap=false")
    sweep = shell.start("run", "toys.py:fine", *SLURM, "--sbatch", f"dependency=afterok:{failing}")
    until(lambda: len(slurm.jobs()) == 2)
    slurm("scontrol", "release", failing)
    assert "can never start. Slurm's reason: DependencyNeverSatisfied" in finish(sweep, 1).stderr
    assert slurm.jobs() == {}


def test_arrays_are_split_at_the_limit_polled_together_and_cancelled_together(shell, slurm):
    (calls := shell.folder / "calls").touch()
    wrap(shell, "squeue", f'echo "$*" >> {calls}; exec $real "$@"')
    flags = ["--bs", "1,2,3,4,5,6,7", "-d", "cuda", "--array-parallelism", "1", "--setup", "touch started; sleep 300"]
    sweep = shell.start("run", "toys.py:fine", *SLURM, *flags)
    until(lambda: (shell.folder / "started").exists() and len(calls.read_text().splitlines()) > 2)
    jobs = slurm.jobs()
    assert (len(jobs), len({job.partition("_")[0] for job in jobs}), list(jobs.values()).count("RUNNING")) == (7, 3, 1)
    assert all(call.count("benchsuite-") == 3 for call in calls.read_text().splitlines())
    assert "Cancelled 7 run(s)" in shell("cancel", "latest").stdout
    finish(sweep, 1)
    assert (shell.statuses(), slurm.jobs()) == (["cancelled"] * 7, {})


def test_a_job_pairs_its_run_with_the_baseline_and_ab_runs_in_a_job(shell, command, slurm, repository):
    night = ("run", repository.model, *SHORT, "--processes", "2", "--slurm", "--mem", "2G", "--baseline", "latest")
    repository.speed("MS, THIRD_MS = 0, 30")  # One long sleep, which a busy machine lengthens by little.
    command(*night)
    bad = repository.speed("MS, THIRD_MS = 0, 60")
    assert "slower (paired)" in command(*night, expect=3).stdout
    result = shell.results()[-1]
    assert (result["source"]["commit"], bool(result["machine"]["slurm"])) == (bad, True)

    flags = "--slurm", "--mem", "2G", "--processes", "4", "--json", "out"
    command("ab", repository.model, *SHORT, *flags, "--a=--rev HEAD~1", expect=3)
    [found] = json.loads((shell.folder / "out").read_text())
    assert found["ratio"] == pytest.approx(1.95, rel=0.07)
    assert len(list((shell.folder / "results").iterdir())) == 2


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_job_reads_the_files_beside_its_modules_as_they_were_submitted(
    shell, command, slurm, repository, is_committed
):
    module = "from pathlib import Path\nMS = int(Path(__file__).with_name('config.json').read_text())\n"
    module += "MS *= len(Path(__file__).with_name('data.bin').read_text())"
    repository.write({"net.py": NET, "speed.py": module, "config.json": "4", "data.bin": "ab"})
    if is_committed:
        repository.commit()
    command("run", repository.model, *SLURM[:-4], "--sbatch", "hold", "--no-wait")
    repository.write({"config.json": "1", "speed.py": "MS = 0"})
    slurm("scontrol", "release", *slurm.runs())
    until(lambda: shell.results() and not slurm.jobs())
    assert shell.results()[0]["timing"]["median_ms"] == pytest.approx(40, rel=0.001)


def test_a_script_runs_from_its_snapshot_in_the_working_folder(shell, command, slurm):
    (shell.folder / "tools").mkdir()
    (shell.folder / "tools" / "__init__.py").write_text("")
    (shell.folder / "data.txt").write_text("")
    script = shell.folder / "tools" / "train.py"
    script.write_text(training("open('data.txt'); assert sys.argv[1:] == ['$(a b)']"))
    command("run", "-m", "tools.train", *SLURM, "--sbatch", "hold", "--no-wait", "--", "$(a b)")
    script.write_text("raise SystemExit('edited')")
    slurm("scontrol", "release", *slurm.runs())
    until(lambda: shell.results() and not slurm.jobs())
    [result] = shell.results()
    assert (result["status"], result["spec"]["test"], result["spec"]["batch_size"]) == ("ok", "train", 4)
