"""What a run and a sweep print: the answer first, and little else."""

import re
from dataclasses import replace

import pytest
import torch
from commands import QUICK
from reported import save_sweep
from simulated import Network, failed

import benchsuite
from benchsuite.profiler.query.answer import folded_layers
from benchsuite.report.text.run import run_text
from benchsuite.results.units import rounded


def test_a_run_fits_a_screen_and_its_first_timing_comes_before_it(shell):
    done = shell("run", "resnet50", "--bs", "1", "--budget", "0.2", "--processes", "2")
    assert re.match(r"First timing: about [\d.,]+ ms for a step", done.stderr)
    assert len(done.stdout.splitlines()) <= 45 and re.search(r"1–5 \(Bottleneck ×5\) +5 ", done.stdout)
    assert "Alive at the peak" in shell("show", "latest").stdout


def test_a_sweep_has_a_line_for_each_run_and_tells_a_cause_once(shell):
    done = shell("run", "toys.py:plain", "toys.py:raises", "--bs", "1,2,3,4", *QUICK, expect=1)
    lines = (done.stdout + done.stderr).splitlines()
    assert len(lines) <= 40 and sum(line.startswith("[") for line in lines) == 8
    assert sum("(log: " in line for line in lines) == 2 and "3 more run(s) have this cause" in done.stdout


def test_metrics_keeps_torchbench_s_lines_in_a_sweep(shell):
    assert shell("run", "toys.py:plain", "--bs", "1,2", "--metrics", "ttfb", *QUICK).stdout.count("CPU Wall Time:") == 2


def test_different_causes_are_each_told(cli, tmp_path):
    errors = {"a": "a needs 3 GB", "b": "b needs 40 GB", "c": "no such file"}
    sweep = save_sweep(tmp_path, "1", [failed(Network(name).result(), error=error) for name, error in errors.items()])
    text = cli("status", sweep, expect=1)
    assert "a needs 3 GB" in text and "1 more run(s) have this cause: b" in text and "no such file" in text


def test_folded_blocks_add_up_and_nested_ones_have_their_own_count():
    def block():
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))

    model = torch.nn.Sequential(*(block() for _ in range(3)))
    profile = benchsuite.profile(model, lambda: model(torch.ones(1, 8)), steps=2)._record
    profile.step_ms = 6.0
    for layer in profile.layers:
        layer.forward_ms = {"Linear": 1.0, "Sequential": 2.0 if layer.path else 6.0}[layer.type]
    root, blocks, inner = folded_layers(profile)
    assert (blocks.path, blocks.type, inner.type, inner.calls) == ("0–2", "Sequential ×3", "Linear ×2", 6)
    assert inner.forward_flops == root.forward_flops == 6 * 2 * 8 * 8
    assert inner.forward_ms == pytest.approx(
        sum(layer.forward_ms for layer in profile.layers if layer.type == "Linear")
    )
    assert "0–1 (Linear ×2)" in run_text(replace(Network().result(), profile=profile), brief=True)

    next(layer for layer in profile.layers if layer.path == "2").forward_ms = 5.0
    assert [layer.path for layer in folded_layers(profile) if layer.type != "Linear ×2"] == ["", "0–1", "2"]


@pytest.mark.parametrize(
    ("value", "uncertainty", "text"),
    [
        (187.251, 56, "187"),
        (18.7251, 0.1, "18.73"),
        (12345.6, 300, "12,300"),
        (0.012345, None, "0.01235"),
        (0, None, "0"),
    ],
)
def test_a_value_has_the_digits_that_were_measured(value, uncertainty, text):
    assert rounded(value, uncertainty) == text
