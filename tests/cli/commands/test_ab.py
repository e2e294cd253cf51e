"""`ab`, and `run --baseline`, with real workers."""

import json
import re
import signal
import sysconfig
import venv
from importlib import metadata
from itertools import pairwise
from pathlib import Path

import pytest
from commands import finish
from layers import slept

SHORT = ("--warmup", "1", "--steps", "6")


def answer(shell):
    [comparison] = json.loads((shell.folder / "out").read_text())
    return comparison


@pytest.mark.reads_the_clock
def test_a_slower_layer_is_found_sized_and_named(shell):
    text = shell("ab", "toys.py:naps", *SHORT, "--b=--env NAP_MS=10", "--json", "out", expect=3).stdout
    found = answer(shell)
    assert (found["model"], found["test"], found["verdict"]) == ("toys.py:naps", "eval", "slower")
    assert found["ci95"][0] < found["ratio"] < found["ci95"][1]
    assert slept(found["old_ms"], 21)
    assert found["ratio"] == pytest.approx(1 + 10 / found["old_ms"], rel=0.05)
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
    shell("ab", "toys.py:tells_who_runs", *sides, *flags)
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
    process = shell.start("ab", "toys.py:fine", "--b=--model toys.py:waits")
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
        (["resnet18", "--b=--thread 1"], "--b: `benchsuite ab` does not take --thread. Did you mean --threads?"),
        (["resnet18", "--b=--env 'A=1"], "--b: No closing quotation"),
        (["resnet18", "--a=--steps 5"], "goes outside --a"),
        (["resnet18", "--bs", "1,2"], "Side A is 2 runs"),
        (["resnet18", "--b=--python nowhere/python"], "there is no interpreter"),
        (["resnet18", "--b=--python /bin/true"], "is not Python 3.11"),
        (["resnet18", "--slurm"], "does not take --slurm"),
    ],
)
def test_wrong_usage(cli, arguments, message):
    assert message in cli("ab", *arguments, expect=2)


@pytest.mark.reads_the_clock
def test_three_nights_against_a_baseline(shell):
    night = ("run", "toys.py:naps", *SHORT, "--threshold", "10%", "--baseline")
    assert "1 added" in shell(*night, "latest").stdout
    [first] = (shell.folder / "results").iterdir()
    [result] = shell.results()
    layers = dict(
        zip(result["layer_samples"]["paths"], zip(*result["layer_samples"]["self_ms"], strict=True), strict=True)
    )
    assert [slept(ms, 4) for ms in layers["3"]] == [True] * 3

    (shell.folder / "NAP_MS").write_text("10")
    assert re.search(r"\+(9|10)\.\d+ ms in 3 \(Sleeper\)", shell(*night, "latest", expect=3).stdout)
    assert "1 slower" in shell("status", "latest", expect=3).stdout
    assert "1 faster" in shell("compare", "latest", first.name).stdout
    assert "**slower**" in (max((shell.folder / "results").iterdir()) / "comparison.md").read_text()

    (shell.folder / "NAP_MS").write_text("no number")
    assert "1 broken" in shell(*night, first, expect=3).stdout
