"""What the report of a results folder must not lose."""

import csv
from dataclasses import replace

from reported import on_ranks, save_sweep
from simulated import Network

from benchsuite.results.result import Source


def markdown(cli):
    return cli("report", "results", "--format", "md")


def test_a_regression_stays_open_when_its_benchmark_has_not_run_for_nine_days(cli, tmp_path):
    slow, calm, old = (Network(name, seed=seed) for seed, name in enumerate(["slow", "calm", "old"]))
    save_sweep(tmp_path / "results", "1-a", [slow.result(), calm.result(), old.result()])
    save_sweep(tmp_path / "results", "2-a", [slow.result(change={"*": 1.5}, night=1), old.result(night=1)])
    save_sweep(tmp_path / "results", "3-a", [calm.result(night=10)])
    text = markdown(cli)
    assert text.startswith("# 1 slower") and "1 more last ran over a week earlier" in text


def test_a_run_that_the_last_night_did_not_make_is_listed_until_it_is_made(cli, tmp_path):
    made, lost = Network("made"), Network("lost", seed=1)
    save_sweep(tmp_path / "results", "1-a", [made.result(), lost.result()], created_at="2026-01-01T00:00:00Z")
    save_sweep(
        tmp_path / "results", "2-a", [made.result(night=1), lost.result().spec], created_at="2026-01-02T00:00:00Z"
    )
    assert markdown(cli).startswith("# 1 with no result")
    save_sweep(tmp_path / "results", "3-a", [lost.result(night=2)], created_at="2026-01-03T00:00:00Z")
    assert "no result" not in markdown(cli)


def test_scaling_is_that_of_one_sweep(cli, tmp_path):
    save_sweep(
        tmp_path / "results",
        "1-a",
        [replace(one, started_at="2026-01-01") for one in (on_ranks(1, 100), on_ranks(2, 125))],
    )
    save_sweep(tmp_path / "results", "2-a", [replace(on_ranks(1, 70), id="later", started_at="2026-01-02")])
    assert "| 1.60× | 80% |" in markdown(cli) and "56%" not in markdown(cli)


def test_an_accepted_slowdown_is_called_so(cli, tmp_path):
    network = Network()
    for night, change in enumerate([{}, {"*": 1.5}]):
        save_sweep(tmp_path / "results", f"{night}-a", [network.result(change=change, night=night)])
    cli("accept")
    assert "| accepted |" in markdown(cli) and "| slower |" not in markdown(cli)


def test_the_csv_has_the_commit_the_branch_and_the_tags(cli, tmp_path):
    result = replace(Network().result(), source=Source(commit="abc", dirty=False, branch="main"))
    save_sweep(tmp_path / "results", "a", [result], tags={"site": "west"})
    [row] = csv.DictReader(cli("report", "results", "--format", "csv").splitlines())
    assert (row["commit"], row["dirty"], row["branch"], row["tags"]) == ("abc", "False", "main", '["site=west"]')
