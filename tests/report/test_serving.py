"""The serving table, from real runs and from made-up ones."""

import json

import pytest
from commands import QUICK
from hypothesis import given
from hypothesis import strategies as st
from readers import browser_page
from reported import served

from benchsuite.report.text.serving import servings
from benchsuite.results.result import percentiles


@given(st.lists(st.floats(0.1, 100), min_size=1, max_size=250))
def test_a_percentile_is_the_least_step_that_enough_steps_do_not_exceed(times):
    for percent, least in ((50, 2), (90, 10), (99, 100)):
        found = percentiles(times)[f"p{percent}_ms"]
        enough = [ms for ms in times if 100 * sum(other <= ms for other in times) >= percent * len(times)]
        assert found == (min(enough) if len(times) >= least else None)


def best(*results):
    [serving] = servings(results)
    return [serving.is_best(choice) for choice in serving.choices]


def test_only_runs_that_no_other_beats_are_marked():
    assert best(served(10), served(15, 4), served(30, 4), served(30, 4, megabytes=50), served(10.1)) == [
        True,
        True,
        False,
        True,
        True,
    ]
    quick = {"quantize": "int8-dynamic"}
    assert best(served(10), served(5, **quick), served(20, **quick)) == [True, True, False]
    assert best(served(10, cosine=1), served(5, cosine=0.99, **quick)) == [True, True]
    assert best(served(10, cosine=1), served(5, cosine=0.9999, **quick)) == [False, True]


def test_the_limit_is_on_p99_and_never_guessed():
    [serving] = servings([served(5), served(10, 4), served(15, 16, slowest=21), served(18, 64, steps=99)])
    assert serving.chosen.result.spec.batch_size == 4 and "1 run(s) may be within it too" in serving.answer()[-1]
    assert servings([served(25)])[0].answer()[-1] == "No run has a p99 within 20 ms."
    assert len(servings([served(5, seq_len=8), served(9, seq_len=16)])) == 2


def test_every_list_is_an_axis(cli):
    lists = "--backend eager,inductor,openvino --quantize none,int8-dynamic --threads 1,2 --seq-len 8,16 --bs 1,2"
    plan = cli("run", "hf_Bert", *lists.split(), "--compile", "max-autotune", "--dry-run")
    assert "Plan: 48 run(s)" in plan and "eager, int8-dynamic, threads=2, seq_len=16" in plan


NET = """
import torch
def make(batch_size, seq_len=4):
    return torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU()), torch.ones(batch_size, seq_len, 256)
"""


def test_the_serving_question_in_one_command(shell):
    (shell.folder / "net.py").write_text(NET)
    lists = "--backend eager,onnxruntime --quantize none,int8-dynamic --seq-len 8 --max-latency 50ms --accuracy"
    text = shell("run", "net.py:make", *lists.split(), "--processes", "1", "--budget", "0.01", "--warmup", "1").stdout
    assert "Serving net.py:make on cpu, sequence length 8" in text and "highest throughput with a p99 within 50" in text
    *_, last = results = shell.results()
    assert all(result["timing"]["p99_ms"] and result["accuracy"]["cosine"] > 0.99 for result in results)
    assert [name[:4] for name in last["export"]["precisions"]] == ["int8"] and last["profile"]["layers"][1][
        "input_shapes"
    ] == [[1, 8, 256]]
    [report] = shell.folder.glob("results/*/report.html")
    with browser_page() as page:
        page.goto(report.as_uri())
        page.get_by_role("heading", name="Serving net.py:make").scroll_into_view_if_needed()
        page.wait_for_function("document.querySelectorAll('.scatterlayer .point').length == 4")


FUSABLE = """
import time
import torch
from torch.nn import Linear, Module, Sequential

class Slow(Module):
    def forward(self, x):
        if not torch.compiler.is_compiling():  # A gain that no noise can hide.
            time.sleep(0.05)
        for _ in range(4):
            x = x * 1.01 + 0.1
        return x

make = lambda _: (Sequential(Linear(256, 256), Sequential(Slow(), Slow()), Linear(256, 256)), torch.ones(256, 256))
"""


def test_ab_says_which_layers_gained_from_compiling(shell):
    (shell.folder / "net.py").write_text(FUSABLE)
    shell(
        "ab", "net.py:make", "--b=--compile", "--processes", "3", "--warmup", "1", "--steps", "4", "--json", "ab.json"
    )
    [found] = json.loads((shell.folder / "ab.json").read_text())
    first = found["layers"][0]
    assert (found["verdict"], first["path"], first["kind"]) == ("faster", "1", "Sequential [fused]") and first[
        "delta_ms"
    ] < 0


def test_generation_has_its_lengths_and_the_time_of_each_later_token(shell):
    flags = ("--weights", "random", "--data", "synthetic", "--seq-len", "8,9000", "--new-tokens", "3")
    text = shell("run", "hf_SmolLM2_generate", *flags, *QUICK).stdout + shell("show", "latest").stdout
    timing = shell.results()[0]["timing"]
    assert "8 in the prompt, 3 new" in text and "takes at most 8,192 tokens, not 9,003" in text
    assert timing["first_token_ms"] + 2 * timing["later_token_ms"] == pytest.approx(timing["median_ms"])
