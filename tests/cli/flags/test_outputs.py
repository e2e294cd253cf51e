"""No command writes its output over its input."""

import shlex

import pytest
from reported import two_nights
from simulated import RELEASED


@pytest.mark.parametrize(
    "line",
    [
        "show a.json -o a.json",
        "show link.json -o ./a.json",
        "compare a.json b.json --json a.json",
        "compare a.json b.json --markdown b.json",
        "report a.json -o link.json",
        "import a.json --json a.json",
        "run train.py --json train.py",
        "run train.py --json a.json -- --config=a.json",
        "run resnet18 --baseline a.json --json a.json",
        "ab train.py:make --junit train.py",
        "bisect train.py --good a --bad b --json train.py",
        "history results --json results/1-a/plan.sweep",
        "status latest --json results/1-a/plan.sweep",
    ],
)
def test_it_is_refused(cli, tmp_path, line):
    two_nights(tmp_path / "results")
    for name in ("a.json", "b.json", "train.py"):
        (tmp_path / name).write_bytes(RELEASED.read_bytes())
    (tmp_path / "link.json").symlink_to("a.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "Give it another name" in cli(*shlex.split(line), expect=2)
    assert {path: path.read_bytes() for path in before} == before


def test_an_earlier_output_is_replaced(cli, tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    cli("compare", RELEASED, RELEASED, "--json", "out.json")
    assert "verdict" in (tmp_path / "out.json").read_text()


@pytest.mark.parametrize("command", ["report", "show"])
def test_an_archive_is_not_replaced_even_without_its_plan(cli, tmp_path, command):
    (tmp_path / "packed-results.zip").write_bytes(b"PK")
    output = cli(command, RELEASED, "--format", "csv", "-o", "packed-results.zip", expect=2)
    assert "must not be replaced" in output and (tmp_path / "packed-results.zip").read_bytes() == b"PK"


def test_a_report_replaces_no_json_but_its_own_metrics_file(cli, tmp_path):
    for _ in range(2):
        cli("report", RELEASED, "--format", "torchbench", "-o", "metrics.json")
    (tmp_path / "report.html").write_bytes(RELEASED.read_bytes())
    assert "must not be replaced" in cli("report", RELEASED, expect=2)
