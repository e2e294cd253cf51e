import json
import shutil
from pathlib import Path

import jsonschema
import msgspec
import pytest
from commands import ROOT
from reported import with_passes_listed

from benchsuite.results import store
from benchsuite.results.atomic import write_atomically

# Written by each release's own commands, and never edited: every later release must open them whole.
RELEASED = sorted(path for path in (Path(__file__).parent / "released").rglob("*.json"))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_the_published_schema_is_the_records_own():
    """`make schema` rewrites it."""
    assert json.loads((ROOT / "docs" / "result.schema.json").read_text()) == store.json_schema()


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_released_results_open_whole(path, cli):
    stored = json.loads(path.read_text())
    jsonschema.validate(stored, store.json_schema())
    assert holds(json.loads(msgspec.json.encode(store.read(path)[0])), with_passes_listed(stored))
    assert stored["spec"]["model"] in cli("show", path, "--all")


def test_a_released_result_with_every_pass_answers(cli):
    (path,) = (path for path in RELEASED if path.parent.name == "0.1.0-passes")
    assert store.read(path)[0].spec.passes == ["stacks", "flow", "call_graph"]
    for view, text in {"operator": "aten::relu", "line": "F.linear(", "flow": "(input)"}.items():
        assert text in cli("show", path, "--view", view, "--only-step", "2")
    assert "torch.relu" in cli("show", path, "--call-graph", "--min-ms", "0")


def test_a_released_sweep_opens(cli, tmp_path):
    folder = shutil.copytree(RELEASED[0].parent, tmp_path / "0.1.0")  # `status` may write the report again.
    assert "1 ok, 1 unsupported" in cli("status", folder)


def test_a_result_that_an_editor_saved_again_reads_the_same(tmp_path):
    indented = json.dumps(json.loads(RELEASED[0].read_text()), indent=2, sort_keys=True)
    (tmp_path / "a.json").write_text(indented, encoding="utf-8-sig", newline="\r\n")
    assert store.read(tmp_path / "a.json") == store.read(RELEASED[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a benchsuite result"),
        ('{"schema_version": 1, "id": "a"', "truncated"),
        ('{"traceEvents": []}', "missing required field"),
        ('{"schema_version": 2}', "newer benchsuite"),
        ("[]", "holds no result"),
        ("[" * 100_000, "not a benchsuite result"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_result(cli, tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    assert message in cli("show", "a.json", expect=2)


def test_stored_text_cannot_control_the_terminal(cli, tmp_path):
    stored = json.loads(RELEASED[0].read_text()) | {"warnings": ["\x1b]0;title\x07[red]"]}
    (tmp_path / "a.json").write_text(json.dumps(stored))
    assert r"\x1b]0;title\x07[red]" in cli("show", "a.json")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(small_disk):
    path = small_disk(16) / "a.json"
    write_atomically(path, b"old")
    with pytest.raises(FileExistsError):
        write_atomically(path, b"new", replace=False)
    with pytest.raises(OSError, match=r"No space left.*a\.json"):
        write_atomically(path, bytes(100_000))
    assert [(file.name, file.read_bytes()) for file in path.parent.iterdir()] == [("a.json", b"old")]
