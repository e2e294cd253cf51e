"""Machines, versions and modes side by side."""

import re
from dataclasses import replace

import pytest
from reported import save_sweep, with_spec
from simulated import NOISY, Network, failed

from benchsuite.report.text.suite import Suite, mean_speedup, suite_in
from benchsuite.results.modes import Compilation
from benchsuite.results.result import Probes

MODELS = ("resnet18", "resnet50", "hf_Bert", "hf_GPT2")


def with_rate(result, batch_size=1):
    rate = 1000 * batch_size / result.timing.median_ms
    timing = replace(result.timing, samples_per_s=rate, throughput=rate, throughput_unit="samples")
    return with_spec(replace(result, timing=timing), batch_size=batch_size)


def run(name, ms, batch_size=1, cpu="old", night=0, megabytes=100, **spec):
    result = Network(name).result(night=night, cpu=cpu)
    timing = replace(result.timing, median_ms=ms, samples_ms=[[0.99 * ms], [ms], [1.01 * ms]])
    memory = replace(result.memory, cpu_peak_bytes=megabytes * 10**6)
    result = replace(result, id=repr((name, ms, cpu, night, spec)), timing=timing, memory=memory)
    return with_spec(with_rate(result, batch_size), **spec)


def squeezed(text):
    return re.sub(" +", " ", text)


def test_two_machines_are_compared_by_throughput_and_by_domain(cli, tmp_path):
    old = save_sweep(tmp_path / "a", "1", [run(name, 100) for name in MODELS])
    # Twice the batch: 8, 2, 1 and 4 times the throughput.
    new = [run(name, ms, 2, "new") for name, ms in zip(MODELS, (25, 100, 200, 50), strict=True)]
    text = squeezed(cli("compare", old, save_sweep(tmp_path / "b", "2", new), "--markdown", "out.md"))
    assert "B is 2.83× as fast as A in 4 runs" in "\n".join(text.splitlines()[:5])
    assert "vision B 2 of 2 (100%) 2 4.00×" in text and "language B 2 of 2 (100%) 2 2.00×" in text
    assert "B gains most in resnet18 train 8.00×, hf_GPT2 train 4.00×, resnet50 train 2.00×." in text
    assert "incomparable" not in text + (tmp_path / "out.md").read_text() and "loses" not in text


def test_a_slower_machine_is_no_regression_and_its_report_says_how_much_slower(cli, tmp_path):
    old = save_sweep(tmp_path / "a", "1", [run(name, 100) for name in MODELS])
    new = save_sweep(tmp_path / "b", "2", [run(name, 200, cpu="new", night=1) for name in MODELS])
    assert "4 compared with another machine" in cli("compare", old, new)
    report = cli("report", new, "--baseline", old, "--format", "md")
    assert report.startswith("# B is 0.50× as fast as A") and "incomparable" not in report


def test_three_sides_with_a_failure_compile_time_and_memory(cli, tmp_path):
    compilation = Compilation(seconds=12.0, cache=None, cached_s=None, graphs=1, graph_breaks=0, break_reasons={})
    compiled = [replace(run(name, 50, megabytes=150, compile=True), compilation=compilation) for name in MODELS]
    sides = [
        [run(name, 100) for name in MODELS],
        [*compiled[:3], failed(compiled[3])],
        [run(name, 125, precision="bf16") for name in MODELS],
    ]
    paths = [save_sweep(tmp_path / str(at), "1", side) for at, side in enumerate(sides)]
    text = squeezed(cli("compare", *paths))
    assert re.search(r"all B 3 of 4 \(75%\) 3 2.00× \S+ – \S+ 12.0 1.50×", text)
    assert "C is 0.80× as fast as A in 4 runs" in text and re.search(r"C: .*bf16", text)
    assert "two sides" in cli("compare", *paths, "--json", "out.json", expect=2)
    together = save_sweep(tmp_path / "all", "1", [result for side in sides for result in side])
    for command in ("status", "show"):
        assert "B is 2.00× as fast as A in 3 runs" in cli(command, together, expect=int(command == "status"))


def test_a_third_side_changes_no_interval_and_its_missing_run_is_told(cli, tmp_path):
    def side(ms, probe_ms, names=MODELS):
        probes = Probes(step_ms=[ms] * 3, probe_ms={"copy": [0.99 * probe_ms, probe_ms, 1.01 * probe_ms]})
        return save_sweep(tmp_path / str(ms), "1", [replace(run(name, ms), probes=probes) for name in names])

    paths = side(100, 1.0), side(50, 0.8), side(80, 1.0, MODELS[1:])
    [two], [three] = (re.findall(r"B is 2.00× as fast.*", cli("compare", *paths[:count])) for count in (2, 3))
    assert two == three and "C lacks 1 run of A" in cli("compare", *paths)


def test_each_batch_size_is_compared_with_its_own():
    eager = [run(name, 100, size) for name in MODELS for size in (1, 8)]
    compiled = [run(name, 50, size, compile=True) for name in MODELS for size in (8, 1)]
    assert [each.speedup for each in suite_in([*eager, *compiled]).sides[1]] == [2] * 8


@pytest.mark.parametrize("other", [{"seq_len": 64}, {"test": "eval"}])
def test_other_work_has_no_speed_up(other):
    sides = [[run(name, 100) for name in MODELS], [run(name, 50, **other) for name in MODELS]]
    assert mean_speedup(Suite.of_results("AB", sides).sides[1]) is None


def test_the_interval_of_equal_sides_holds_one():
    held = 0
    for seed in range(40):
        networks = [Network(f"net{at}", layers=4, seed=100 * seed + at) for at in range(8)]
        sides = [[with_rate(network.result(NOISY, night=night)) for network in networks] for night in (0, 1)]
        _, (low, high) = mean_speedup(Suite.of_results("AB", sides).sides[1])
        held += low < 1 < high
    assert held >= 37
