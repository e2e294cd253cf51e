"""What release 1656a39 stored must open whole. Its own commands wrote these files, which are never edited.

`test_store.py` checks the plain result files of every release. The pages of the sweeps were left out for their size.
"""

import csv
import gzip
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import msgspec
import pytest
from reported import with_passes_listed

import benchsuite
from benchsuite.results import store
from benchsuite.sweep import packing
from benchsuite.sweep.folder import SweepFolder

RELEASE = Path(__file__).parent / "released" / "1656a39"
KINDS = ("script", "ranks", "trace", "export", "nights", "packed")


@pytest.fixture(autouse=True)
def copy(tmp_path):
    """Some commands write into a sweep's folder."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "ab.json").write_bytes(gzip.decompress((RELEASE / "ab.json.gz").read_bytes()))


@pytest.fixture
def sweeps(tmp_path):
    """The sweeps of each kind, oldest first."""
    return {kind: sorted((tmp_path / kind).iterdir()) for kind in KINDS}


def values_in(record, place=()):
    """Each value in decoded JSON, by its place."""
    if not isinstance(record, dict | list):
        return {place: record}
    members = record.items() if isinstance(record, dict) else enumerate(record)
    values = {(*place, "length"): len(record)} if isinstance(record, list) else {}
    for key, member in members:
        values |= values_in(member, (*place, key))
    return values


def assert_nothing_lost(stored, read):
    before, after = values_in(with_passes_listed(stored)), values_in(json.loads(msgspec.json.encode(read)))
    assert {place: after.get(place, "lost") for place in before} == before


def in_rows(record):
    """Undo the packing of lists by column, as docs/sweeps.md describes it."""
    if isinstance(record, list):
        return [in_rows(member) for member in record]
    if not isinstance(record, dict):
        return record
    if columns := record.get("$columns"):
        rows = zip(*map(in_rows, columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]
    return {key: in_rows(member) for key, member in record.items()}


def stored_results(sweep):
    """Read without benchsuite."""
    if not (sweep / "packed-results.zip").exists():
        return [json.loads(path.read_bytes()) for path in sorted(sweep.glob("*.json"))]
    with zipfile.ZipFile(sweep / "packed-results.zip") as archive:
        return [in_rows(json.loads(archive.read(name))) for name in archive.namelist() if name.endswith(".columns")]


@pytest.mark.parametrize("kind", KINDS)
def test_status_gives_every_stored_value_back(cli, sweeps, tmp_path, kind):
    sweep = sweeps[kind][-1]
    stored = stored_results(sweep)
    assert len(stored) == (4 if kind == "packed" else 1)
    cli("status", sweep, "--json", "out.json", expect={"nights": 3, "packed": 1}.get(kind, 0))
    assert_nothing_lost(stored, json.loads((tmp_path / "out.json").read_bytes()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_keeps_every_stored_value(sweeps, kind):
    for sweep in sweeps[kind]:
        assert_nothing_lost(json.loads((sweep / "plan.sweep").read_bytes()), SweepFolder(sweep).plan)


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("script", ["train.py --lr 0.01", "each step of SGD", "train.py:17: time.sleep(0.03)", "(data)"]),
        ("ranks", ["2 on 1 host(s) (ddp, gloo)", "9,280 samples/s", "(communication all_reduce)"]),
        ("trace", ["The trace trace.json", "Linear_1 (Linear)", "ran under torch.profiler"]),
        ("export", ["by onnxruntime 1.32.0", "agree with eager fp64", "FusedGemm"]),
        ("packed", ["net.py:make", "1 (ReLU)", "ValueError: no such layer"]),
    ],
)
def test_show_prints_what_is_special_to_each_kind(cli, sweeps, kind, texts):
    printed = cli("show", *sweeps[kind], "--all")
    assert [text for text in texts if text not in printed] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_in_each_format(cli, sweeps, tmp_path, kind):
    sweep = sweeps[kind][-1]
    stored = stored_results(sweep)
    for name in ("report.html", "report.md", "report.csv"):
        cli("report", sweep, "-o", name)
        assert stored[0]["spec"]["model"] in (tmp_path / name).read_text()
    rows = list(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == [result["status"] for result in stored]
    assert float(rows[0]["median_ms"]) == stored[0]["timing"]["median_ms"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_compares_with_itself(cli, sweeps, tmp_path, kind):
    cli("compare", sweeps[kind][0], sweeps[kind][0], "--json", "out.json")
    comparisons = json.loads((tmp_path / "out.json").read_bytes())
    assert [(one["verdict"], one["ratio"]) for one in comparisons if one["ratio"]] == [("same", 1)]


def test_a_script_keeps_its_slowdown_and_goes_on_by_its_mean(cli, sweeps):
    [stored] = stored_results(sweep := sweeps["script"][0])
    assert f"slowdown of the median {stored['profile']['slowdown']:.2f}×" in cli("show", sweep)
    assert stored["timing"]["mean_ms"] in json.loads(cli("report", sweep, "--format=torchbench"))["metrics"].values()


def test_the_stored_pairs_of_a_night_still_give_its_verdict(cli, sweeps, tmp_path):
    """The second night's layer `1` sleeps for 12 ms, and the first night's for 4 ms."""
    cli("compare", *sweeps["nights"], "--json", "compared.json", expect=3)
    cli("history", "--results-dir", "nights", "--json", "history.json")
    for name in ("compared.json", "history.json"):
        [found] = json.loads((tmp_path / name).read_bytes())
        assert (found["verdict"], found["method"], found["layers"][0]["path"]) == ("slower", "pairs", "1")
        assert [found["ratio"], *found["ci95"]] == pytest.approx([2.947, 2.934, 2.960], abs=0.0005)
    assert "slower (paired)" in cli("status", sweeps["nights"][-1], expect=3)


def test_a_history_reads_every_kind(cli):
    assert "in 7 results of 6 series" in cli("history", "--results-dir", ".")


def test_the_json_of_ab(cli, tmp_path):
    stored = json.loads((tmp_path / "ab.json").read_bytes())
    assert_nothing_lost(stored, store.read_comparisons(tmp_path / "ab.json"))
    assert "paired ratio 2.952 (95% interval 2.929 – 2.975)" in cli("report", "ab.json", "--format", "md")
    cli("report", "ab.json", "-o", "report.html")
    assert "paired.py:make" in (tmp_path / "report.html").read_text()


def test_a_packed_result_opens_by_its_old_path(cli, sweeps):
    path = sweeps["packed"][0] / "0000-net_py_make-train-cpu.json"
    assert "1 (ReLU)" in cli("show", path)
    assert "1 (ReLU)" in str(benchsuite.load_profile(path))


def test_a_packed_sweep_unpacks_to_its_results_trace_and_log(sweeps):
    [sweep] = sweeps["packed"]
    stored = stored_results(sweep)
    trace, log = "0000-net_py_make-train-cpu.trace.json", "logs/0002-unfinished_py_make-train-cpu.log"
    with zipfile.ZipFile(sweep / "packed-results.zip") as results, tarfile.open(sweep / "packed-files.tar.xz") as files:
        contents = {trace: results.read(trace), log: files.extractfile(log).read()}
    packing.unpack(SweepFolder(sweep))
    assert {name: (sweep / name).read_bytes() for name in contents} == contents
    assert [json.loads(path.read_bytes()) for path in sorted(sweep.glob("*-cpu.json"))] == stored
