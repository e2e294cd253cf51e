"""`run`, `ab` and `load_results`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import ROOT
from IPython.core.formatters import DisplayFormatter
from reported import HOSTILE, save_sweep, two_nights
from simulated import RELEASED, Network, failed

import benchsuite
from benchsuite.cli.flags.keywords import words_of
from benchsuite.settings.table import SETTINGS

QUICK = {"processes": 1, "warmup": 1, "steps": 2, "profile": False}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "toys.py").write_text((ROOT / "tests" / "toys.py").read_text())


def in_notebook(value):
    return DisplayFormatter().format(value)[0]


@pytest.mark.slow
def test_run_returns_what_it_stores_with_the_failures(capsys):
    results = benchsuite.run(["toys.py:plain", "toys.py:raises"], bs=[1, 4], tag={"who": "me"}, **QUICK)
    assert [(each.status, each.spec.batch_size) for each in results] == [
        ("ok", 1),
        ("ok", 4),
        ("failed", 1),
        ("failed", 4),
    ]
    assert len((results[:2] + results[3:]).to_dataframe()) == 3
    assert results == benchsuite.load_results("latest") and results[0].tags == {"who": "me"}
    frame = results.to_dataframe()
    assert frame.step_ms[1] == results[1].timing.step_ms and frame.step_ms.isna().tolist() == [False, False, True, True]
    assert "CPU Wall Time" not in capsys.readouterr().out


@pytest.mark.slow
def test_ab_returns_the_comparison_and_raises_for_a_side_that_fails():
    found = benchsuite.ab("toys.py:naps", b={"env": {"NAP_MS": 10}}, processes=3, steps=4)
    assert found.verdict == "slower" and len(found.pairs) == 3
    assert all("Verdict: slower" in text for text in in_notebook(found).values())
    with pytest.raises(benchsuite.BenchsuiteError, match="raises"):
        benchsuite.ab("toys.py:plain", b={"model": "toys.py:raises"})


def test_keywords_become_the_command_s_words():
    keywords = {
        "devices": ["cpu", "cuda"],
        "compile": False,
        "amp": False,
        "seed": None,
        "env": {"A": 1},
        "results_dir": Path("a b"),
        "args": ["--lr", 0.1],
    }
    words = ["--device=cpu,cuda", "--no-compile", "--env=A=1", "--results-dir=a b", "--script-args=--lr"]
    assert words_of(keywords, SETTINGS.values(), "run") == [*words, "--script-args=0.1"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: benchsuite.run("resnet18", thread=2), "Did you mean threads"),
        (lambda: benchsuite.run("resnet18", compile="yes"), "True or False"),
        (lambda: benchsuite.run("resnet18", bs=0), "--bs"),
        (lambda: benchsuite.run("resnet81"), "Did you mean resnet18"),
        (lambda: benchsuite.run("--help"), "keyword arguments"),
        (lambda: benchsuite.run(torch.nn.Linear(1, 1)), "benchsuite.profile"),
        (lambda: benchsuite.ab("resnet18", b="--compile"), "must be a dict"),
        (lambda: benchsuite.ab(["resnet18", "resnet50"]), "one model"),
        (lambda: benchsuite.load_results("nowhere"), "no file, folder or sweep"),
        (lambda: benchsuite.load_results(["a", "b"]), "one path"),
    ],
)
def test_wrong_usage(call, message):
    with pytest.raises(benchsuite.BenchsuiteError, match=message):
        call()


def test_a_folder_s_results_are_in_the_order_of_time_with_the_columns_of_the_csv(cli, tmp_path):
    two_nights(tmp_path / "results")
    frame = benchsuite.load_results(tmp_path / "results").to_dataframe()
    assert len(frame) == 6 and frame.started_at.is_monotonic_increasing
    assert list(frame) == cli("report", "results", "--format", "csv").splitlines()[0].split(",")


def test_a_notebook_shows_names_as_text(tmp_path):
    result = Network(HOSTILE).result()
    results = benchsuite.load_results(save_sweep(tmp_path, "a", [result, failed(result, error=HOSTILE)]))
    for shown in map(in_notebook, (results, *results)):
        assert (
            "<img" not in shown["text/html"] and "&lt;img" in shown["text/html"] and "\x1b" not in shown["text/plain"]
        )


def test_loading_results_imports_no_torch():
    code = (
        f"import sys, benchsuite; print(benchsuite.load_results({str(RELEASED)!r})); assert 'torch' not in sys.modules"
    )
    assert (
        b"word_lstm" in subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout
    )
