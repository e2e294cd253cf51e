import json
import os
from dataclasses import replace

import pytest
from simulated import NOISY, QUIET, Network, failed, save

from benchsuite.analysis import index
from benchsuite.results import store
from benchsuite.results.result import Kept, Source


@pytest.fixture
def history(cli, tmp_path):
    def run(*flags):
        text = cli("history", "--json", "changes", *flags)
        return text, json.loads((tmp_path / "changes").read_text())

    return run


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


def nights(network, changes, count=40, noise=QUIET, **machine):
    """`changes` maps a first night to what holds from then on."""
    made = []
    for night in range(count):
        latest = max((first for first in changes if first <= night), default=None)
        made.append(network.result(noise, night=night, **machine | changes.get(latest, {})))
    return made


def test_changes_that_share_a_cause_are_grouped(history, results):
    for number in range(5):
        change = {"depthwise Conv2d": 1.5} if number < 3 else {}
        upgrade = {20: {"torch": "2.15.0", "change": change}}
        save(results, *nights(Network(f"net{number}", seed=number), upgrade, noise=NOISY))
    text, found = history()
    assert "2026-01-21  slower" in text
    assert "depthwise Conv2d, 3 models, with torch 2.15.0" in text
    assert sorted((one["model"], one["date"][:10]) for one in found) == [(f"net{n}", "2026-01-21") for n in range(3)]
    assert found[0]["differences"] == [{"name": "torch", "old": "2.14.1", "new": "2.15.0"}]
    assert history("--model", "net1")[1][0]["model"] == "net1"
    assert history("--since", "2026-01-22")[1] == []


def test_a_regression_and_its_fix_each_have_a_date_a_size_and_a_layer(history, results):
    network = Network()
    save(results, *nights(network, {10: {"change": network.adding("block2.1", 0.1)}, 14: {}}))
    text, (broke, fixed) = history()
    assert (broke["verdict"], broke["date"][:10], broke["runs_after"]) == ("slower", "2026-01-11", 4)
    assert (fixed["verdict"], fixed["date"][:10]) == ("faster", "2026-01-15")
    assert broke["ratio"] == pytest.approx(1.1, abs=0.02)
    assert [(layer["path"], round(layer["delta_ms"])) for layer in fixed["layers"]] == [("block2.1", -3)]
    assert "with no change of environment" in text
    assert history("--threshold", "20%")[1] == []


def test_noise_and_outliers_are_not_changes(history, results):
    for seed in range(10):
        network = Network(f"net{seed}", layers=24, seed=seed)
        outliers = {15: {"change": {"*": 3}}, 16: {}, 30: {"change": {"block0.0": 4}}, 31: {}, 59: {"change": {"*": 2}}}
        save(results, *nights(network, outliers, 60, NOISY if seed % 2 else QUIET))
    text, found = history()
    assert (found, "in 600 results of 10 series" in text) == ([], True)


def test_each_kind_of_machine_and_of_work_is_a_series_of_its_own(history, results):
    network = Network()
    made = nights(network, {10: {"cpu": "Slow CPU", "change": {"*": 2}}, 20: {"change": {"*": 3}}}, 30)
    save(results, *made[:20], *(replace(result, workload_version=99) for result in made[20:]))
    text, found = history()
    assert (found, "of 3 series" in text) == ([], True)


def test_runs_without_layers_failures_and_a_model_that_gains_layers(history, results):
    small, large = Network(layers=60), Network(layers=61, seed=1)
    large.ms[:60], large.ms[60] = small.ms, 6
    made = nights(small, {})[:20] + nights(large, {})[20:]
    made[5], made[25], made[8] = replace(made[5], layer_samples=None), failed(made[25]), failed(made[8])
    [found] = history(save(results, *made))[1]
    assert (found["date"][:10], [layer["path"] for layer in found["layers"]]) == ("2026-01-21", ["block10.0"])


def test_a_short_series_of_timings_alone(history, results):
    made = nights(Network(), {4: {"change": {"*": 1.2}, "threads": 1}}, 8)
    text, [found] = history(save(results, *(replace(result, layer_samples=None) for result in made)))
    assert (found["layers"], "the whole step, 1 model, with threads 1" in text) == ([], True)


def test_damaged_files_are_named_each_time_and_skipped(history, results):
    made = nights(Network(), {20: {"change": {"*": 1.2}}})
    save(results, *made)
    store.export(results / "exported.json", made)
    (results / "cut.json").write_text('{"schema_version": 1, "id"')
    (results / "binary.json").write_bytes(b"\xff\x00")
    (results / "dangling.json").symlink_to("nowhere")
    (results / "loop").symlink_to(".")
    (results / "0.trace.json").write_text("{}")
    os.mkfifo(results / "pipe.json")
    store.write(results / "zero.json", replace(made[0], timing=replace(made[0].timing, samples_ms=[[0.0]])))
    store.write(results / "undated.json", replace(made[0], started_at="last night"))
    for _ in range(2):
        text, found = history()
        assert (len(found), text.count("Skipped"), "in 40 results" in text) == (1, 6, True)
        assert all(f"{name}.json" in text for name in ("cut", "binary", "dangling", "pipe", "zero", "undated"))


def test_the_index_reads_only_what_changed_and_can_be_lost(history, results, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    made, read, original = nights(Network(), {20: {"change": {"*": 1.2}}}), [], index.read_checked
    monkeypatch.setattr(index, "read_checked", lambda path: read.append(path) or original(path))
    first = history(save(results, *made))
    assert (history(), len(read)) == (first, 40)
    [cache] = (tmp_path / "cache").rglob("index-*")
    cache.write_bytes(cache.read_bytes()[:1000])
    assert (history(), len(read)) == (first, 80)

    save(results, *(replace(result, timing=made[0].timing, layer_samples=None) for result in made[20:]))
    assert (history()[1], len(read)) == ([], 100)
    next(results.iterdir()).unlink()
    assert "in 39 results" in history()[0]


def test_wrong_usage(cli, results):
    assert "There is no folder" in cli("history", "nowhere", expect=2)
    results.mkdir()
    assert "no measured result" in cli("history", expect=2)
    save(results, Network("resnet").result())
    assert "Did you mean resnet?" in cli("history", "--model", "resnt", expect=2)
    assert "expected a date" in cli("history", "--since", "1/2/2026", expect=2)


@pytest.mark.parametrize("outlier_night", [1, 5, 28])
def test_one_outlier_neither_hides_a_change_nor_makes_one(history, results, outlier_night):
    network = Network()
    made = nights(network, {15: {"change": {"*": 1.1}}}, 30)
    made[outlier_night] = network.result(change={"*": 2}, night=outlier_night)
    [found] = history(save(results, *made))[1]
    assert (found["date"][:10], found["ratio"]) == ("2026-01-16", pytest.approx(1.1, abs=0.01))


def test_a_nightly_build_of_torch_is_named_and_the_night_s_host_is_not(history, results):
    network = Network()
    for night in range(20):
        change = {"*": 1.2 if night >= 10 else 1}
        save(results, network.result(change=change, night=night, torch=f"2.15.dev{night}", hostname=f"n{night % 3}"))
    assert history()[1][0]["differences"] == [{"name": "torch", "old": "2.15.dev9", "new": "2.15.dev10"}]


def test_settings_used_in_parallel_are_separate_series(history, results):
    network = Network()
    for threads, changes in ((1, {0: {"change": {"*": 2}}}), (2, {20: {"change": {"*": 1.2}}})):
        save(results, *(replace(run, spec=replace(run.spec, threads=threads)) for run in nights(network, changes)))
    assert [(one["settings"], one["date"][:10]) for one in history()[1]] == [("threads=2", "2026-01-21")]


def test_a_layer_is_found_after_all_were_renamed(history, results):
    network, renamed = Network(), Network()
    renamed.paths = [f"module.{path}" for path in network.paths]
    later = nights(renamed, {30: {"change": renamed.adding("module.block1.0", 0.05)}}, noise=NOISY)[20:]
    [found] = history(save(results, *nights(network, {}, 20, NOISY), *later))[1]
    assert (found["date"][:10], found["layers"][0]["path"]) == ("2026-01-31", "module.block1.0")


@pytest.mark.parametrize("count", [5, 6, 7, 8])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_large_change_to_a_noisier_level_is_found_and_stays_found(history, results, count, loaded):
    network = Network()
    for night, ms in enumerate([7.6, 5.7, 6.4, 6.3, 24.9, 35.2, 25.8, 35.6][:count]):
        factors = network.random.lognormal(0, 0.5 * (loaded and night > 3), 60)
        result = network.result(change=dict(zip(network.paths, factors, strict=True)) | {"*": ms / 30}, night=night)
        save(results, replace(result, timing=replace(result.timing, median_ms=ms)))
    for seed in range(30):
        save(results, *nights(Network(f"other{seed}", layers=6, seed=seed), {}, count))
    assert [(one["model"], one["verdict"], one["date"][:10]) for one in history()[1]] == [
        ("net", "slower", "2026-01-05")
    ]


@pytest.mark.parametrize(("turn", "count"), [(1, 12), (1, 40), (2, 16), (3, 48), (3, 12)])
def test_a_slow_node_is_named(history, results, turn, count):
    network = Network()
    for night in range(count):
        node = night // turn % 4
        save(results, network.result(night=night, hostname=f"n{node}", change={"*": 1.3 if node == 3 else 1}))
    text, [found] = history()
    assert (found["ratio"], found["differences"][0]["new"]) == (pytest.approx(1.3, abs=0.02), "n3")
    assert "n3" in text.partition("\n")[0] and "no change of environment" not in text


def test_nodes_that_are_alike_hide_no_change_and_are_not_blamed(history, results):
    network = Network()
    for night in range(40):
        save(results, network.result(night=night, hostname=f"n{night % 4}", change={"*": 1.3 if night > 21 else 1}))
    assert [(one["node"], one["date"][:10]) for one in history()[1]] == [(None, "2026-01-23")]


def test_by_commit_by_branch_and_by_tag(history, results, cli):
    network = Network()
    for night, place in enumerate([7, 0, 6, 1, 5, 2, 4, 3]):
        result = network.result(night=night, change={"*": 1.3 if place >= 4 else 1})
        source = Source(commit=f"c{place}" * 20, dirty=False, branch="main")
        save(results, replace(result, source=source, kept=Kept(commit_order=(0, place)), tags={"site": "a"}))
        save(results, replace(network.result(night=night + 0.5), source=replace(source, branch="other")))
    for flags in (("--branch", "main"), ("--tag", "site=a")):
        text, [found] = history("--by", "commit", *flags)
        assert (found["old_commit"], found["new_commit"], "in 8 results" in text) == ("c3" * 20, "c4" * 20, True)
        assert [line[:2] for line in text.splitlines()[3:11]] == [f"c{place}" for place in range(8)]
    assert cli("report", results, "--branch", "other", "--format", "csv").count("\n") == 9
    assert "No result has the tag site=b" in cli("history", "--tag", "site=b", expect=2)
