"""The file is read with Prometheus's own client library."""

from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from reported import HOSTILE, SHOWN, save_sweep, two_nights
from simulated import Network

from benchsuite.results import store


def gauges(text):
    families = text_string_to_metric_families(text)
    return {family.name.removeprefix("benchsuite_"): family.samples for family in families}


def test_a_night_has_its_failures_regressions_and_times(cli, tmp_path):
    sweep = two_nights(tmp_path / "results")
    cli("report", "results", "-o", "night.prom")
    found = gauges((tmp_path / "night.prom").read_text())
    values = {name: {sample.labels["model"]: sample.value for sample in found[name]} for name in found}
    assert values["ok"] == {"steady": 1, "slow": 1, "oom": 0}
    assert values["regression"] == {"steady": 0, "slow": 1, "oom": 1}
    [steady] = store.read(next(sweep.glob("0000-*.json")))
    assert values["step_seconds"]["steady"] == pytest.approx(steady.timing.step_ms / 1000)
    assert "oom" not in values["step_seconds"] and "compile_seconds" not in values


def test_a_name_stays_text_and_no_two_samples_have_the_same_labels(cli, tmp_path):
    result = Network(HOSTILE + '"\\\n').result()
    save_sweep(tmp_path / "results", "a", [result, replace(result, id="other", weights="custom")])
    samples = gauges(cli("report", "latest", "--format", "prometheus"))["step_seconds"]
    assert [sample.labels["model"] for sample in samples] == [SHOWN + '"\\\\n'] * 2
    assert samples[0].labels != samples[1].labels
