"""`run --weights`, from the command line."""

import argparse

import torch
from commands import QUICK

NET = "import torch\ndef make(size): return torch.nn.Linear(3, 2), torch.ones(size, 3)"


def test_the_place_that_an_error_suggests_can_be_run(shell):
    (shell.folder / "net.py").write_text(NET)
    states = {name: torch.nn.Linear(3, 2).state_dict() for name in ("student", "teacher")}
    torch.save(states | {"args": argparse.Namespace()}, shell.folder / "last.ckpt")
    refused = shell("run", "net.py:make", "--weights", "last.ckpt", *QUICK, expect=1)
    assert "--weights last.ckpt:teacher" in " ".join((refused.stdout + refused.stderr).split())
    assert "Traceback" not in refused.stdout + refused.stderr
    shell("run", "net.py:make", "--weights", "last.ckpt:teacher", *QUICK)
    (result,) = (result for result in shell.results() if result["status"] == "ok")
    assert (result["weights"], result["weights_source"]) == ("custom", f"{shell.folder}/last.ckpt:teacher")
