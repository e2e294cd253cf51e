import csv
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
from commands import QUICK, ROOT, block
from reported import save_sweep
from simulated import RELEASED

from benchsuite.cli.flags.files import read_settings
from benchsuite.cli.flags.parser import Parser
from benchsuite.results import store
from benchsuite.zoo import registry

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [
        "docs/profiling/profiler.md",
        "docs/profiling/flops.md",
        "docs/models.md",
        "docs/own-code/python.md",
        "docs/profiling/queries.md",
        "docs/other-tools.md",
    ],
)
@pytest.mark.slow
def test_the_python_example_runs(page, tmp_path):
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr


def test_the_example_of_a_user_s_module_runs(shell):
    (shell.folder / "net.py").write_text(block("docs/running.md", "python"))
    assert "batch size 32" in shell("run", "net.py:make", "-t", "train", "--bs", "32", *QUICK).stdout


def test_the_sweep_file_reads(tmp_path):
    (tmp_path / "night.toml").write_text(block("docs/sweeps.md", "toml"))
    settings = read_settings(tmp_path / "night.toml")
    assert (settings["time_s"], settings["sbatch"]) == (1800, [("mail-type", "FAIL")])


def commands_on(page):
    """The arguments of each command in its examples, and of each `python run.py` in its text."""
    text = page.read_text()
    lines = [line for example in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for line in example.splitlines()]
    lines += re.findall(r"python run\.py [\w-][^`#>\n]*", text)
    lines = (re.sub(r"^python (run|install)\.py", r"benchsuite \1", line).removeprefix("python -m ") for line in lines)
    return [
        shlex.split(line, comments=True)[1:]
        for line in lines
        if line.startswith("benchsuite ") and "--help" not in line
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_the_developers_pages_name_exist(page):
    named = re.findall(r"`((?:\w+/)+(?:[a-z_]+\.py)?)`", (ROOT / page).read_text())
    assert (
        named and [name for name in named if not any((ROOT / top / name).exists() for top in ("benchsuite", ""))] == []
    )


class Understood(Exception):
    pass


@pytest.mark.parametrize("page", [page for page in PAGES if commands_on(page)], ids=lambda page: page.name)
def test_commands_on_stored_results_run_and_the_others_parse(page, cli, tmp_path, monkeypatch):
    [result] = store.read(next((RELEASED.parents[1] / "0.1.0-passes").iterdir()))
    nights = {"OLD": "2026-01-01", "NEW": "2026-01-02"}
    for name, day in nights.items():
        save_sweep(tmp_path / "results", f"{day}-a", [replace(result, id=name, started_at=day)])

    def read_only(parser, arguments, read=Parser.read):
        read(parser, arguments)
        raise Understood

    for command, *arguments in commands_on(page):
        if command in ("show", "report", "compare", "history", "status"):
            printed = cli(command, *(f"{nights[word]}-a" if word in nights else word for word in arguments))
            assert (tmp_path / arguments[arguments.index("-o") + 1]).stat().st_size if "-o" in arguments else printed
        else:
            with monkeypatch.context() as patch, pytest.raises(Understood):
                patch.setattr(Parser, "read", read_only)
                cli(command, *arguments)


@pytest.mark.parametrize("name", registry.names())
def test_the_table_of_models_has_the_batch_sizes(name):
    about = registry.metadata_of(name)
    sizes = [f"{kind.get('train', '–')}/{kind['eval']}" for kind in about.batch_size.values()]
    [row] = (row for row in csv.reader((ROOT / "docs/models/zoo.csv").read_text().splitlines()) if row[0] == name)
    assert [row[1], *row[4:6]] == [about.domain, *sizes]


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in (ROOT / "docs").rglob("*.md")) <= 30_000


def test_torchbench_s_104_models_lead_to_models_of_the_zoo():
    page = (ROOT / "docs" / "models" / "torchbench.md").read_text()
    same, other, nearest, none = (part.partition("\n")[2] for part in page.split("\n## ")[1:])

    def column(table, number):
        return {
            name for row in re.findall(r"^\|.*", table, re.M) for name in re.findall(r"`(\w+)`", row.split("|")[number])
        }

    namesakes = set(re.findall(r"`(\w+)`", same)) | column(other, 1)
    theirs_only = column(nearest, 1) | column(none, 1)
    assert namesakes | column(nearest, 2) <= set(registry.names())
    assert len(namesakes | theirs_only) == 104 and theirs_only.isdisjoint(registry.names())
