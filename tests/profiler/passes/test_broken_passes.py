"""If torch lacks a private interface, only the passes that need it fail. Plain timing still works."""

import json
from importlib import import_module

import pytest
import torch
from commands import QUICK
from layers import torch_state, train_step
from torch import nn

import benchsuite
from benchsuite.profiler.passes import PASSES, steps_needed

EVERY_PASS = {each.name: True for each in PASSES if each.optional}
# One value that only this pass gives.
VALUE_OF = {
    "counting": lambda profile: profile["layers"][1]["forward_flops"],
    "memory": lambda profile: profile["layers"][1]["peak_bytes"],
    "timing": lambda profile: profile["layers"][1]["forward_ms"],
    "roofline": lambda profile: profile["limits"],
    "stacks": lambda profile: profile["sites"],
    "flow": lambda profile: profile["flow"],
    "call_graph": lambda profile: profile["call_graph"],
    "operators": lambda profile: profile["layers"][1]["operators"],
}


def profiled():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    return benchsuite.profile(model, train_step(model, torch.ones(2, 4)), 2, **EVERY_PASS)


def missing(profile):
    return {name for name, value in VALUE_OF.items() if value(profile.to_dict()) is None}


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("optional", [[], *([name] for name in EVERY_PASS), list(EVERY_PASS)])
def test_each_pass_runs_as_many_steps_as_it_says(optional, steps, fake_clock):
    model, outputs = nn.Linear(4, 4), []
    benchsuite.profile(model, lambda: outputs.append(model(torch.ones(4))), steps, **dict.fromkeys(optional, True))
    assert len(outputs) == 1 + steps_needed(steps, optional)
    assert steps_needed(steps, optional, retries=1) == steps_needed(steps, optional) + 3


@pytest.mark.parametrize("name", [each.name for each in PASSES])
def test_a_pass_that_fails_loses_only_its_own_values(name, monkeypatch):
    monkeypatch.delattr(import_module(f"benchsuite.profiler.passes.{name}"), "run")
    profile = profiled()
    assert missing(profile) == {name, *["roofline"] * (name in ("counting", "timing"))}
    assert f"the {name} pass failed: AttributeError" in str(profile)
    assert "0 " in profile.query().text() and "Advice" in profile.advise().text()


@pytest.mark.parametrize(
    ("owner", "name", "lost"),
    [
        (torch._C._profiler, "_RecordFunctionFast", {"stacks", "operators"}),
        (torch._C, "_dispatch_has_kernel_for_dispatch_key", {"counting", "roofline", "stacks", "flow"}),
    ],
)
def test_a_private_name_that_is_gone_inside_a_step_leaves_torch_as_it_was(owner, name, lost, monkeypatch):
    before = torch_state()
    monkeypatch.delattr(owner, name)
    assert (missing(profiled()), torch_state()) == (lost, before)


def test_an_error_of_the_step_is_not_taken_for_the_profiler_s():
    model, widths = nn.Linear(4, 4), iter([4, 5, 5])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        benchsuite.profile(model, lambda: model(torch.ones(next(widths))))


@pytest.mark.parametrize("flags", [["--no-profile"], ["--profile"], ["--no-profile", "--compile"]])
def test_timing_works_when_the_private_interfaces_cannot_be_imported(shell, flags):
    (shell.folder / "sitecustomize.py").write_text(
        "import sys; sys.modules['benchsuite.profiler.capture.torch_private'] = None"
    )
    env = ["--env", f"PYTHONPATH={shell.folder}", "--env", "TORCHDYNAMO_DISABLE=1"]
    printed = shell("run", "actor_critic", "-t", "train", *QUICK, *flags, *env, "--json", "out.json").stdout
    [result] = json.loads((shell.folder / "out.json").read_text())
    assert (result["status"], result["timing"]["median_ms"] > 0, result["profile"]) == ("ok", True, None)
    said = dict(zip(result["warning_codes"], result["warnings"], strict=True))
    assert ("incomplete_profile" in said, "not_measured" in said) == ("--profile" in flags, "--compile" in flags)
    assert all(text in printed for text in said.values())
