"""`benchsuite tune`, through the command."""

import json
import signal

import pytest
from commands import QUICK, finish, until
from training_scripts import training

# torch.compile is switched off, so its candidates fail at once. The loader's sleep is what there is to gain.
NO_COMPILER = {"TORCHDYNAMO_DISABLE": "1"}
WAITING = training(ms=8, batches="DataLoader(Samples(2), 4)", after="torch.save(model.state_dict(), 'last.pt')")


def test_a_stopped_search_goes_on_and_its_flags_repeat_the_winner(shell):
    (shell.folder / "train.py").write_text(WAITING)
    running = shell.start("tune", "train.py", "--threads", "1", **NO_COMPILER)
    [journal] = until(lambda: list(shell.folder.glob("results/*/logs/*.trials")), seconds=120)
    running.send_signal(signal.SIGINT)
    assert "resume" in finish(running, 130).stderr
    first = next(iter(json.loads(journal.read_text())["trials"].values()))

    printed = shell("resume", "latest", **NO_COMPILER).stdout
    [result] = shell.results()
    tuning = result["tuning"]
    assert first["speedup"] in [each["speedup"] for each in tuning["tried"]] or "--env" in tuning["flags"]
    assert "--loader-workers" in tuning["flags"] and tuning["ci95"][0] > 1 and "num_workers=" in printed
    assert any("compiled nothing" in (each["rejected"] or "") for each in tuning["tried"])
    assert not journal.exists() and not (shell.folder / "last.pt").exists()

    shell("run", "train.py", *QUICK, *tuning["flags"])
    shell("report", str(journal.parents[1]), "-o", "page.html")
    assert "num_workers=" in (shell.folder / "page.html").read_text()
    shell.assert_nothing_left()


def test_an_export_is_kept_in_a_new_folder_only(shell):
    (shell.folder / "net.py").write_text(
        "import torch\nmake = lambda size: (torch.nn.Linear(4, 4), torch.ones(size, 4))"
    )
    flags = "run", "net.py:make", "--backend", "onnxruntime", "--keep-export", "kept", *QUICK
    shell(*flags)
    assert list((shell.folder / "kept").glob("*.onnx"))
    assert "exists already" in shell(*flags, expect=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Name one model"),
        ("resnet18 resnet50", "Name one model"),
        ("resnet18 --bs 1,2", "is 2 runs"),
        ("resnet18 --budget soon", "90s, 10m or 1h"),
        ("resnet18 --budget 10", "too short"),
        ("resnet18 --slurm --no-wait --json out.json", "--no-wait"),
        ("resnet18 --keep-export .", "exists already"),
    ],
)
def test_bad_flags_are_named(cli, arguments, message):
    assert message in cli("tune", *arguments.split(), expect=2)
