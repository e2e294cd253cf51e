"""What `report` reads, what it compares with, and its forms for other tools."""

import csv
import io
import json
import re
from dataclasses import replace

import pytest
from commands import QUICK
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from reported import SHOWN, forty_nights, hostile_nights, real_profile, save_sweep, two_nights, with_spec
from simulated import Network, failed, save

from benchsuite.report import overview
from benchsuite.report.loading import Loader
from benchsuite.report.page.flames import change_flame, step_flame
from benchsuite.results import store
from benchsuite.results.comparison import Comparison, LayerSides


def sheet(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli("report", *arguments, "--format", "csv"))))


def verdicts(cli, *arguments):
    return {row["model"]: row["verdict"] for row in sheet(cli, *arguments)}


def test_the_csv_has_the_stored_values_and_compare_s_verdicts(cli, tmp_path):
    sweep = two_nights(tmp_path / "results")
    cli("compare", "1-a", "2-b", "--json", "c.json", expect=3)
    rows = sheet(cli, "latest")
    for row, file, compared in zip(
        rows, sorted(sweep.glob("*.json")), json.loads((tmp_path / "c.json").read_text()), strict=True
    ):
        [result] = store.read(file)
        assert (row["id"], row["verdict"], row["ratio"]) == (
            result.id,
            compared["verdict"],
            str(compared["ratio"] or ""),
        )
        assert row["median_ms"] == (str(result.timing.median_ms) if result.timing else "")
    assert (rows[1]["layer"], rows[2]["error"], rows[2]["cpu_peak_bytes"]) == ("block2.1", "it ran out of memory", "")


def test_a_folder_s_csv_has_every_run_once(cli, tmp_path):
    folder = forty_nights(tmp_path / "results")
    store.export(folder / "exported.json", store.read(next((folder / "0").iterdir())))
    rows = sheet(cli, folder)
    assert (len(rows), {row["started_at"][:10] for row in rows if row["verdict"]}) == (80, {"2026-02-09"})


def test_the_baseline_is_the_flag_s_then_the_plan_s_then_the_sweeps_beside_it(cli, tmp_path):
    network, results = Network(), tmp_path / "results"
    fast = save(tmp_path / "fast", network.result(change={"*": 0.5}), Network("gone").result())
    slow = save(tmp_path / "slow", network.result(change={"*": 2}))
    first = save_sweep(results, "1-a", [network.result(night=1)])
    save(results / "not-a-sweep", network.result(change={"*": 3}, night=1.5))
    (results / "not-a-sweep" / "other.json").write_text("{}")
    plain = save_sweep(results, "2-a", [network.result(night=2)], threshold=0.1)
    planned = save_sweep(results, "3-a", [network.result(night=3)], baseline=str(fast))
    assert [verdicts(cli, sweep) for sweep in (first, plain, planned)] == [
        {"net": one} for one in ("", "same", "slower")
    ]
    assert verdicts(cli, planned, "--baseline", slow) == {"net": "faster"}
    assert verdicts(cli, plain, "--baseline", fast) == {"net": "slower"}
    assert verdicts(cli, two_nights(tmp_path / "more"), "--baseline", slow)["net"] == "missing"
    save(fast, network.result(change={"*": 4}, night=4))
    assert verdicts(cli, planned) == {"net": "slower"}
    assert verdicts(cli, planned, "--threshold", "300%") == {"net": "same"}
    fast.rename(tmp_path / "moved")
    assert "There is no comparison" in cli("report", planned, "--format", "md")


VARIANTS = {
    "threads=1": lambda result: with_spec(result, threads=1),
    "cpu:1": lambda result: with_spec(result, device="cpu:1"),
    "weights pretrained": lambda result: replace(result, weights="pretrained"),
    "Xeon": lambda result: replace(result, machine=replace(result.machine, cpu="Xeon")),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_that_run_side_by_side_are_each_compared_with_themselves(cli, tmp_path, name):
    network = Network()
    for night in range(3):
        variant = VARIANTS[name](network.result(change={"*": 6 if night == 2 else 2}, night=night))
        save_sweep(tmp_path / "results", f"{night}-a", [variant, network.result(night=night + 0.1)], threshold=0.1)
    assert [row["verdict"] for row in sheet(cli, "1-a")] == ["same", "same"]
    text = cli("report", "results", "--format", "md")
    [slower] = re.findall(r"\*\*slower\*\*: (.*)\n\n- (?:59|60)\.", text)
    assert text.startswith("# 1 slower\n") and name in slower


def test_a_row_has_its_own_trend_and_an_old_failure_is_ignored(tmp_path):
    network = Network()
    save(tmp_path, with_spec(failed(network.result()), threads=7))
    for night in range(12):
        slow = with_spec(network.result(change={"*": 2 if night > 5 else 1}, night=night), threads=1)
        save(tmp_path, slow, network.result(night=night + 0.1))
    report = Loader(skipped=print, results_dir=tmp_path).load(tmp_path)
    found = {row.settings: row.trend and (row.trend.lines[0].name, len(row.trend.changes)) for row in report.rows}
    assert found == {"threads=7": None, "threads=1": ("threads=1", 1), "": ("default settings", 0)}
    assert overview.headline(report) == "1 slower; 1 slowdown over time"


def test_what_could_not_be_compared_is_not_called_fine(cli, tmp_path):
    first, second = Network("first"), Network("second")
    save_sweep(tmp_path / "results", "1-a", [first.result(), second.result()])
    save_sweep(tmp_path / "results", "2-a", [first.result(night=1), replace(second.result(night=1), data="standard")])
    assert cli("report", "latest", "--format", "md").startswith(
        "# No regression was found, but 1 could not be compared"
    )


def test_a_stored_history_keeps_its_days(cli, tmp_path):
    cli("history", forty_nights(tmp_path / "results"), "--json", "h.json")
    assert "(from 2026-01-21)" in cli("report", "h.json", "--format", "md")
    assert [row["started_at"] for row in sheet(cli, "h.json")] == ["2026-01-21T01:00:00Z"]


def test_markdown_leads_with_the_findings(cli, tmp_path):
    cli("report", two_nights(tmp_path / "results"), "-o", "REPORT.MD")
    text = (tmp_path / "REPORT.MD").read_text()
    places = [text.index(part) for part in ("**broken**", "**slower**", "`block2.1`", "## Benchmarks", "## Machines")]
    assert text.startswith("# 1 broken, 1 slower") and places == sorted(places)
    assert "with torch 2.15.0" in cli("report", forty_nights(tmp_path / "year"), "--format", "md")


def test_names_stay_text_in_markdown_and_in_a_spreadsheet(cli, tmp_path):
    sweep = hostile_nights(tmp_path / "results")
    cli("compare", "2-a", "3-a", "--json", "c.json", expect=3)
    edited = [one | {"notes": ["<img src=x> [a](b)"]} for one in json.loads((tmp_path / "c.json").read_text())]
    (tmp_path / "c.json").write_text(json.dumps(edited))
    for path in (sweep, sweep.parent, min(sweep.glob("*.json")), "c.json"):
        text = cli("report", path, "--format", "md")
        blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(text)
        tokens = [token for block in blocks for token in (block, *(block.children or ()))]
        assert not {token.type for token in tokens} & {"html_inline", "html_block", "link_open", "image"}
        assert SHOWN in [token.content for token in tokens if token.type == "code_inline"] and "\x1b" not in text
    first, second = sheet(cli, sweep)
    assert {first["model"], first["layer"], first["hostname"], second["error"]} == {f"'{SHOWN}"}


def test_torchbench_s_metrics_file(cli, tmp_path):
    result = Network("resnet50").result()
    on_gpu = with_spec(replace(result, memory=replace(result.memory, device_peak_bytes=1_500_000_000)), device="cuda")
    runs = [
        with_spec(on_gpu, test="eval", batch_size=32, precision="fp16"),
        with_spec(on_gpu, batch_size=8, compile=True, dynamic_shapes=True),
        with_spec(failed(result, "oom", "no room"), batch_size=2, threads=4),
    ]
    cli("report", save_sweep(tmp_path, "1-a", runs), "--format", "torchbench", "-o", "metrics.json")
    written = json.loads((tmp_path / "metrics.json").read_text())
    commit = result.machine.torch_build["git_version"]
    assert written["environ"] == {"pytorch_git_version": commit, "pytorch_version": "2.14.1"}
    settings = [
        "test=eval, device=cuda, bs=None, extra_args=['--precision', 'fp16']",
        "test=train, device=cuda, bs=8, extra_args=['--precision', 'fp32', '--compile', '--dynamic-shapes']",
        "test=train, device=cpu, bs=2, extra_args=['--precision', 'fp32', '--threads', '4']",
    ]
    measured = {
        "latencies": result.timing.median_ms,
        "cpu_peak_mem": result.memory.cpu_peak_bytes / 1e9,
        "gpu_peak_mem": 1.5,
    }
    assert written["metrics"] == {
        f"model=resnet50, {setting}, metric={name}": value
        for setting, values in zip(
            settings, [measured, measured, dict.fromkeys(list(measured)[:2], "oom: no room")], strict=True
        )
        for name, value in values.items()
    }


def test_torchbench_s_file_refuses_to_merge_unlike_runs(cli, tmp_path):
    network = Network()
    save(tmp_path / "machines", network.result(cpu="A"), network.result(cpu="B"))
    save(tmp_path / "versions", network.result(), Network("other").result(torch="2.15.0"))
    assert "two kinds of machine" in cli("report", "machines", "--format", "torchbench", expect=2)
    assert "(2.14.1, 2.15.0)" in cli("report", "versions", "--format", "torchbench", expect=2)


def test_a_damaged_result_or_profile_is_named_and_the_rest_reported(cli, tmp_path):
    sweep = two_nights(tmp_path / "results")
    steady, slow, _ = sorted(sweep.glob("*.json"))
    slow.write_text(slow.read_text()[:100])
    stored = json.loads(steady.read_text())
    stored["profile"]["memory_curve"]["at"].pop()
    steady.write_text(json.dumps(stored))
    printed = cli("report", sweep)
    assert printed.count("Skipped") == 2 and slow.name in printed and "its memory curve" in printed
    assert "1 broken, 1 with no result" in (tmp_path / "report.html").read_text()
    assert "damaged profile" in cli("report", steady, expect=2)


def test_wrong_usage_writes_nothing_and_spares_results(cli, tmp_path):
    sweep = two_nights(tmp_path / "results")
    (tmp_path / "empty").mkdir()
    cli("compare", "1-a", "2-b", "--json", "c.json", expect=3)
    (tmp_path / "zero.json").write_text(json.dumps([json.loads((tmp_path / "c.json").read_text())[0] | {"ratio": 0}]))
    (tmp_path / "odd.json").write_text('[{"verdict": "slower"}]')
    (tmp_path / "none.json").write_text("[]")
    result = min(sweep.glob("*.json"))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for arguments, message in {
        ("nowhere",): "There is no file, folder or sweep 'nowhere'",
        ("empty",): "holds no result",
        ("none.json",): "holds no result",
        ("zero.json",): "zero, negative or too large",
        ("odd.json",): "not a list of comparisons",
        ("c.json", "--baseline", "1-a"): "finished comparisons",
        ("c.json", "--format", "torchbench"): "needs results",
        ("c.json", "--format", "csv", "-o", "c.json"): "which this command reads",
        (sweep, "--format", "torchbench", "-o", result): "which this command reads",
        (sweep, "--format", "torchbench", "-o", "c.json"): "must not be replaced",
        (sweep, "--format", "md", "-o", sweep / "plan.sweep"): "Give it another name",
        (sweep, "-o", "report.pdf"): "Use .html, .md, .csv, .xml or .prom",
        (sweep, "-o", "no/report.html"): "a folder that exists",
        (sweep, "--baseline", sweep): "no other result",
    }.items():
        assert message in cli("report", *arguments, expect=2)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_a_sweep_leaves_its_report_and_the_second_night_s_names_the_layer(shell, cli):
    night = ("run", "toys.py:naps", "toys.py:fine", "--warmup", "1", "--steps", "5")
    shell(*night)
    (shell.folder / "NAP_MS").write_text("10")
    printed = shell(*night).stdout
    report = max(shell.folder.glob("results/*/report.html"))
    assert f"Report: {report}" in printed and " ms in layer 3 (Sleeper)" in report.read_text()
    written = report.stat().st_mtime_ns
    assert f"Report: {report}" in cli("status", "latest") and report.stat().st_mtime_ns == written
    report.unlink()
    report.mkdir()
    assert "There is no report" in shell("status", "latest").stderr
    assert "Report" not in shell("run", "toys.py:fine", *QUICK).stdout


def test_a_shared_layer_appears_under_each_block_that_called_it():
    chart = step_flame(real_profile())
    frames = [at for at, path in enumerate(chart["paths"]) if path == "shared"]
    assert sorted(chart["paths"][chart["parents"][at]] for at in frames) == ["first", "first", "second", "second"]
    assert sum(chart["ms"][at] for at in frames) == pytest.approx(real_profile().layers[-1].total_ms, abs=1e-5)


_times = st.floats(0, 100).map(lambda ms: round(ms, 3))


@given(
    st.dictionaries(st.lists(st.sampled_from("ab0"), max_size=4).map(".".join), st.tuples(_times, _times), min_size=1)
)
def test_every_frame_fits_in_its_parent_and_no_time_is_lost(layers):
    old_ms, new_ms = map(list, zip(*layers.values(), strict=True))
    sides = LayerSides(paths=list(layers), kinds=["Kind"] * len(layers), old_ms=old_ms, new_ms=new_ms)
    benchmark = {"model": "net", "test": "eval", "device": "cpu", "batch_size": 1, "precision": "fp32"}
    chart = change_flame(Comparison(**benchmark, compile=False, channels_last=False, verdict="same"), sides)
    assert chart["ms"][0] == pytest.approx(sum(map(max, layers.values())))
    for frame, width in enumerate(chart["ms"]):
        assert chart["parents"][frame] < frame
        assert (
            sum(ms for ms, parent in zip(chart["ms"], chart["parents"], strict=True) if parent == frame) <= width + 1e-4
        )
