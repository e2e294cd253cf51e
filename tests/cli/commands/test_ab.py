"""`ab`, and `run --baseline`, with real workers."""

import json
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from itertools import pairwise
from pathlib import Path

import pytest
from commands import QUICK, WRITES, block, finish
from repositories import NET, leftovers, wheels

SHORT = ("--warmup", "1", "--steps", "6")


def answer(shell):
    [comparison] = json.loads((shell.folder / "out").read_text())
    return comparison


def test_a_slower_layer_is_found_sized_and_named(shell):
    text = shell("ab", "toys.py:naps", *SHORT, "--b=--env NAP_MS=10", "--json", "out", expect=3).stdout
    found = answer(shell)
    assert (found["model"], found["test"], found["verdict"]) == ("toys.py:naps", "eval", "slower")
    assert found["ci95"][0] < found["ratio"] < found["ci95"][1]
    assert found["old_ms"] == pytest.approx(20, abs=0.01)
    assert found["ratio"] == pytest.approx(1.5, abs=0.001)
    assert [(layer["path"], round(layer["delta_ms"])) for layer in found["layers"]] == [("3", 10)]
    assert len(found["pairs"]) <= 9
    assert "$NAP_MS: none → 10" in text
    shell("report", "out")
    page = (shell.folder / "report.html").read_text()
    assert "--env NAP_MS=10" in page and "paired ratio" in page and "3 (Sleeper): " in page
    assert list((shell.folder / "results").iterdir()) == []


def test_identical_sides_are_the_same(shell):
    shell("ab", "toys.py:naps", *SHORT, "--threshold", "10%", "--json", "out")
    assert (answer(shell)["verdict"], answer(shell)["layers"]) == ("same", [])


def test_new_workers_are_interleaved_in_balanced_order_while_the_other_is_frozen(shell):
    sides = ("--a", "--env=SIDE=A", "--b", "--env SIDE=B")
    flags = ("--warmup", "1", "--steps", "4", "--processes", "2", "--no-profile", "--threshold", "50%")
    shell("ab", "toys.py:tells_who_runs", *WRITES, *sides, *flags)
    turns = [line.split() for line in (shell.folder / "turns").read_text().splitlines()]
    assert "".join(side for side, _, _ in turns) == "AB" + "ABBAABBA" + "BA" + "ABBAABBA"
    assert len({pid for _, pid, _ in turns}) == 4
    assert {now[2] for before, now in pairwise(turns[:10]) if before[1] != now[1]} == {"T"}


def test_another_model_and_batch_until_the_budget_is_spent(shell):
    other = "--b=--model toys.py:plain --bs 4"
    text = shell("ab", "toys.py:naps", *SHORT, other, "--budget", "1", "--json", "out").stdout
    assert (answer(shell)["verdict"], len(answer(shell)["pairs"])) == ("faster", 3)
    assert "For each sample" in text
    assert "model: toys.py:naps → toys.py:plain" in text


def test_another_interpreter_needs_only_torch(shell):
    other = shell.folder / "other env"
    venv.create(other, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": other}))
    needed = [re.match(r"[\w.-]+", line)[0] for line in metadata.requires("torch") if "extra ==" not in line]
    installed = {dist.name.lower().replace("_", "-"): dist for dist in metadata.distributions()}
    for name in {name.lower().replace("_", "-") for name in ("torch", "numpy", "mpmath", "markupsafe", *needed)}:
        for top in {file.parts[0] for file in installed[name].files} - {".."} if name in installed else ():
            if not (packages / top).exists():
                (packages / top).symlink_to(installed[name].locate_file(top))
    side = "--b=--python 'other env' --model toys.py:lacks_benchsuite"
    text = shell("ab", "toys.py:naps", *SHORT, side, "--processes", "2", "--json", "out", PYTHONPATH="").stdout
    assert answer(shell)["ratio"] < 0.5
    assert re.search(r"transformers: \S+ → none", text)

    flags = "toys.py:lacks_benchsuite", "--python", "other env"
    shell("run", *flags, *QUICK, PYTHONPATH="")
    [result] = shell.results()
    assert result["spec"]["interpreter"] == str(other / "bin/python") and "timm" not in result["machine"]["packages"]
    assert "needs" in shell("memory", *flags, "-d", "cuda", PYTHONPATH="").stdout
    assert "Tuned" in shell("tune", *flags, "--budget", "30s", PYTHONPATH="").stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model toys.py:segfaults", "crashed: the worker was killed by SIGSEGV"),
        ("--model toys.py:hangs --timeout 3", "timeout: a pair was not done within 3 s"),
    ],
)
def test_a_side_that_fails_is_named_with_its_log(shell, flags, cause):
    error = shell("ab", "toys.py:fine", *SHORT, f"--b={flags}", expect=1).stderr
    assert ("Side B" in error, cause in error) == (True, True)
    assert "toys.py" in Path(re.search(r"log: (.*)\)", error)[1]).read_text()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_frozen_worker_outlives_the_command(shell, number, status):
    process = shell.start("ab", "toys.py:fine", "--b=--model toys.py:waits", *WRITES)
    shell.reached("waiting")
    assert "stopped" in [survivor.status() for survivor in shell.survivors()]
    process.send_signal(number)
    finish(process, status)
    shell.assert_nothing_left()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--b=--compile"], "Name a model"),
        (["resnet81"], "Did you mean resnet18"),
        (["resnet18", "--b=--thread 1"], "--b: `benchsuite ab` does not take --thread. Did you mean --threads"),
        (["resnet18", "--b=--env 'A=1"], "--b: No closing quotation"),
        (["resnet18", "--a=--steps 5"], "goes outside --a"),
        (["resnet18", "--bs", "1,2"], "Side A is 2 runs"),
        (["resnet18", "--b=--python nowhere/python"], "there is no interpreter"),
        (["resnet18", "--b=--python /bin/true"], "is not Python 3.11"),
        (["resnet18", "--partition", "gpu"], "Add --slurm"),
        (["resnet18", "--a=--with torch"], "expected PACKAGE==VERSION"),
        (["resnet18", "--a=--build make"], "Add --rev"),
        (["resnet18", "--repo", "."], "Give a side --rev"),
        (["resnet18", "--fail-on", "slow"], "expected slower or broken"),
    ],
)
def test_wrong_usage(cli, arguments, message):
    assert message in cli("ab", *arguments, expect=2)


def test_threads_that_both_sides_have_are_named(shell):
    printed = shell("ab", "toys.py:naps", "--b=--threads 1", "--processes", "2", *SHORT, OMP_NUM_THREADS="1").stdout
    assert "--threads changed nothing" in printed


def test_three_nights_against_a_baseline(shell):
    night = ("run", "toys.py:naps", *SHORT, "--threshold", "10%", "--baseline")
    assert "1 added" in shell(*night, "latest").stdout
    [first] = (shell.folder / "results").iterdir()
    [result] = shell.results()
    layers = dict(
        zip(result["layer_samples"]["paths"], zip(*result["layer_samples"]["self_ms"], strict=True), strict=True)
    )
    assert layers["3"] == pytest.approx([4] * 3, abs=0.01)

    (shell.folder / "NAP_MS").write_text("10")
    assert re.search(r"\+(9|10)\.\d+ ms in layer 3 \(Sleeper\)", shell(*night, "latest", expect=3).stdout)
    assert "1 slower" in shell("status", "latest", expect=3).stdout
    assert "1 faster" in shell("compare", "latest", first.name).stdout
    assert "**slower**" in (max((shell.folder / "results").iterdir()) / "comparison.md").read_text()

    (shell.folder / "NAP_MS").write_text("no number")
    assert "1 broken" in shell(*night, first, expect=3).stdout


def test_the_documented_check_of_a_pull_request(shell, repository, cache_folder):
    repository.speed("MS = 3")
    repository.commit(
        {"other.py": NET.replace("speed.MS", "1").replace('getattr(speed, "THIRD_MS", 0)', "0"), "gone.py": NET}
    )
    repository.commit({"speed.py": "MS = 3; THIRD_MS = 9", "gone.py": "raise OSError('gone')"})
    before = repository.state()
    [line] = re.findall(r"benchsuite ab net.py:make (.*)", block("docs/regressions/ci.md", "yaml"))
    models = [repository.model.replace("net.py", name) for name in ("net.py", "other.py", "gone.py")]
    summary = shell.folder / "summary"
    shell(
        "ab",
        *models,
        *shlex.split(line),
        *SHORT,
        "--threshold",
        "20%",
        "--json",
        "out",
        expect=3,
        GITHUB_STEP_SUMMARY=str(summary),
    )
    found = json.loads((shell.folder / "out").read_text())
    assert ([one["verdict"] for one in found], found[0]["layers"][0]["path"]) == (["slower", "same", "broken"], "2")
    assert "1 broken, 1 slower, 1 same" in summary.read_text()
    assert 'tests="3" failures="2"' in (shell.folder / "benchmarks.xml").read_text()
    assert (repository.state(), leftovers(cache_folder)) == (before, [])


def test_a_package_s_version_against_a_commit_that_is_installed_by_its_build(shell, repository, cache_folder):
    pip = wheels(shell.folder / "wheels", {"1.0": "MS = 3"})
    wheels(repository.path / "dist", {"2.0": "MS = 6"})
    repository.commit()
    (shell.folder / "net.py").write_text(NET)
    built = f"--b=--repo '{repository.path}' --rev main --build 'pip install dist/*.whl'"
    flags = ("--processes", "3", "--json", "out", "--markdown", "out.md")
    shell("ab", "net.py:make", *SHORT, "--a=--with speed==1.0", built, *flags, expect=3, **pip)
    assert answer(shell)["ratio"] == pytest.approx(2, abs=0.001)
    assert "--with speed==1.0" in (shell.folder / "out.md").read_text()
    assert subprocess.run([sys.executable, "-c", "import speed"], capture_output=True, check=False).returncode


def test_a_commit_that_the_model_does_not_import_is_refused(shell, repository):
    repository.commit({"unused.py": ""})
    error = shell("ab", "toys.py:naps", *SHORT, f"--a=--repo '{repository.path}' --rev main", expect=2).stderr
    assert "imports nothing that is committed" in error


def test_sides_that_do_not_fit_together_take_turns(shell):
    text = shell(
        "ab", "toys.py:fits_only_once", *SHORT, "--processes", "2", "--threshold", "90%", "--json", "out"
    ).stdout
    assert "whole processes took turns" in text
    assert [len(pair["b_ms"]) for pair in answer(shell)["pairs"]] == [6, 6]


def test_a_version_that_cannot_be_made_gets_an_error_and_leaves_nothing(
    cli, repository, tmp_path, small_disk, monkeypatch
):
    repository.speed("#" * 2**20)
    monkeypatch.setenv("BENCHSUITE_CACHE", str(disk := small_disk(512)))
    assert "has no revision 'nothing'" in cli("ab", repository.model, "--a=--rev nothing", expect=2)
    assert "is full" in cli("ab", repository.model, "--a=--rev HEAD", expect=1)
    repository.speed("MS = 1")
    failing = "--a=--rev HEAD --build 'echo no compiler; exit 4'"
    assert "the build exited with status 4: no compiler" in cli("ab", repository.model, failing, expect=1)
    assert (leftovers(disk / "versions"), (tmp_path / "results").exists()) == ([], False)
