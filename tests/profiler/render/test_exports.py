"""Each form of a query's table, read by a real reader of that form."""

import csv
import json

import pandas as pd
import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from layers import by_name, eval_step, resnet18
from readers import browser_page, pprof_top, spans_in_devtools
from torch import nn

import benchsuite
from benchsuite.errors import UsageError

HOSTILE = ["=1+1", "<img src=x onerror=alert(1)>", 'a,"b"\n\x1b[2J', "é中"]


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


@pytest.fixture
def resnet():
    return resnet18()[1]


@pytest.fixture(scope="module")
def hostile():
    model = nn.Sequential()
    for name in HOSTILE:
        model.add_module(name, nn.Linear(2, 2))
    return benchsuite.profile(model, eval_step(model, torch.ones(2)), 1)


@pytest.mark.parametrize("view", ["tree", "type", "operator", "line", "stack"])
def test_json_csv_and_the_dataframe_agree(resnet, view, tmp_path):
    table = resnet.query(view)
    for name in ("a.json", "a.csv"):
        table.write(tmp_path / name)
    assert json.loads((tmp_path / "a.json").read_text()) == table.rows
    frame = table.to_dataframe().dropna(axis=1, how="all")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv").dropna(axis=1, how="all"), frame)


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(hostile):
    table = hostile.query(type="Linear", columns="output_shapes")
    rows = list(csv.DictReader(table.to_csv().splitlines()))
    assert [row["name"] for row in rows] == ["'=1+1", HOSTILE[1], r'a,"b"\n\x1b[2J', "é中"]
    assert json.loads(rows[0]["output_shapes"]) == [[2]]
    assert ("\x1b" in str(table), len(str(table).splitlines())) == (False, 7)


def test_a_notebook_shows_a_table_in_which_names_stay_text(hostile, page, tmp_path):
    table = hostile.query(type="Linear", columns="params")
    table.write(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    assert page.locator("td:first-child").all_inner_texts() == [*HOSTILE[:2], r'a,"b"\n\x1b[2J', "é中"]
    for shown in (table, hostile):
        page.set_content(DisplayFormatter().format(shown)[0]["text/html"])
        assert (page.locator("table").count(), page.locator("img").count()) == (1, 0)


def test_devtools_reads_a_query_s_trace(resnet, page, tmp_path):
    table = resnet.query(depth=2, hide="layer2")
    table.write(tmp_path / "a.trace.json")
    spans = {name: (parent, ms) for name, parent, ms in spans_in_devtools(page, tmp_path / "a.trace.json")}
    assert [spans[name][0] for name in ("(model)", "layer1.1", "layer2.0", "fc")] == [None, "layer1", *["(model)"] * 2]
    expected = {name: row["total_ms"] for name, row in by_name(table).items()}
    assert {name: ms for name, (_, ms) in spans.items()} == pytest.approx(expected, abs=2e-4)


def test_devtools_reads_the_timeline(resnet, page, tmp_path):
    resnet.write_trace(tmp_path / "a.json")
    nested = [(name, parent) for name, parent, _ in spans_in_devtools(page, tmp_path / "a.json")]
    assert sum(name == "aten::conv2d" for name, _ in nested) == 2 * 20
    assert nested.count(("aten::conv2d", "layer1.0.conv1")) == 2
    assert {("layer1.0.conv1", "layer1.0"), ("ResNet", "step 2")} <= set(nested)


def test_pprof_reads_times_flops_and_parameters(resnet, tmp_path):
    table, path = resnet.query(depth=1, columns="total_ms,self_ms,backward_ms,flops"), tmp_path / "a.pb.gz"
    table.write(path)
    rows, times = by_name(table), pprof_top(path)
    assert {name: whole / 1e6 for name, (_, whole) in times.items()} == pytest.approx(
        {name: row["total_ms"] for name, row in rows.items()}, abs=1e-4
    )
    assert times["(model)"][0] / 1e6 == pytest.approx(rows["(model)"]["self_ms"], abs=1e-4)
    assert pprof_top(path, "backward")["layer2"][1] / 1e6 == pytest.approx(rows["layer2"]["backward_ms"], abs=1e-4)
    assert pprof_top(path, "flops")["layer3"][1] == rows["layer3"]["flops"]
    assert pprof_top(path, "params")["(model)"] == (0, 11_689_512)


def test_pprof_reads_python_stacks(resnet, tmp_path):
    table = resnet.query("stack")
    table.write(tmp_path / "a.pprof")
    (row,) = (row for row in table.rows if row["code"] == "x = self.layer2(x)")
    assert pprof_top(tmp_path / "a.pprof", "flops")[row["name"]] == (0, row["flops"])


def test_a_format_that_there_is_not(resnet, tmp_path):
    for name, format, message in [("a.xlsx", None, r"\.csv, \.html"), ("a", "prof", "json, csv, html, trace, pprof")]:
        with pytest.raises(UsageError, match=message):
            resnet.query().write(tmp_path / name, format)
    with pytest.raises(UsageError, match="No row has"):
        resnet.query(min_ms=1e9).write(tmp_path / "a.pb.gz")
    assert list(tmp_path.iterdir()) == []
