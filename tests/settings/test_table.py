"""What a new row in the table of settings or of metrics gets without further code."""

from dataclasses import fields, replace
from typing import get_args

import pytest
from commands import ROOT
from simulated import RELEASED

from benchsuite.analysis.verdict import compare
from benchsuite.report.export import spreadsheet, torchbench
from benchsuite.report.text.comparison import comparison_text
from benchsuite.report.text.run import run_text
from benchsuite.results import store
from benchsuite.results.metrics import METRICS, UNITS, Metric
from benchsuite.results.modes import GpuUse
from benchsuite.results.result import Memory, Timing
from benchsuite.results.spec import RunSpec
from benchsuite.results.warnings import Code
from benchsuite.settings.table import SETTINGS
from benchsuite.sweep.plan import SlurmOptions

[OLD] = store.read(RELEASED)


def test_each_field_of_a_run_has_a_flag():
    names = {field.name for record in (RunSpec, SlurmOptions) for field in fields(record)}
    assert names - SETTINGS.keys() == {
        "applied_precision",
        "model",
        "batch_size",
        "auto_batch",
        "passes",
        "kind",
        "auto_test",
        "node",
        "location",
        "folder",
    }


@pytest.mark.parametrize(
    ("role", "comparable", "series"), [("work", False, "seed=7"), ("speed", True, "seed=7"), ("listed", True, "")]
)
def test_a_setting_s_role_decides_how_runs_are_compared(role, comparable, series, monkeypatch):
    monkeypatch.setitem(SETTINGS, "seed", SETTINGS["seed"].but(role=role))
    new = replace(OLD, id="new", spec=replace(OLD.spec, seed=7))
    [comparison] = compare([(OLD, new)], 0.02)
    assert (comparison.verdict != "incomparable", comparison.settings) == (comparable, series)
    assert [(fact.name, fact.new) for fact in comparison.differences] == [("seed", "7")]
    assert ("--seed" in torchbench._extra_args(new.spec)) == bool(series)


def test_each_metric_is_a_field_with_a_unit_and_a_column():
    records = {"timing": Timing, "memory": Memory, "gpu": GpuUse}
    for metric in METRICS.values():
        assert metric.name in {*dir(record := records[metric.record]), *(field.name for field in fields(record))}
        assert metric.unit in UNITS and metric.column in spreadsheet.COLUMNS


def test_a_new_metric_is_printed_and_compared(monkeypatch):
    monkeypatch.setitem(METRICS, "cpu_baseline_bytes", Metric("memory", "cpu_baseline_bytes", "Imports", "bytes"))
    old, new = (replace(OLD, memory=replace(OLD.memory, cpu_baseline_bytes=size)) for size in (10**6, 2 * 10**6))
    assert "Imports:      2 MB" in run_text(new)
    assert "Imports 1 MB 2 MB" in " ".join(comparison_text(compare([(old, new)], 0.02), 0.02).split())


def test_the_manual_lists_each_warning_code():
    manual = (ROOT / "docs" / "results.md").read_text()
    assert [code for code in get_args(Code) if f"`{code}`" not in manual] == []
