import re
import subprocess
import sys

import pytest
from commands import QUICK, ROOT, block

from benchsuite.cli.aliases import spelled_out
from benchsuite.cli.run_flags import run_parser
from benchsuite.cli.settings import read_settings
from benchsuite.zoo import registry

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["docs/profiler.md", "docs/models.md", "docs/queries.md", "docs/other-tools.md"])
def test_the_python_example_runs(page, tmp_path):
    done = subprocess.run([sys.executable, "-c", block(page, "python")], cwd=tmp_path, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_example_of_a_user_s_module_runs(shell):
    (shell.folder / "net.py").write_text(block("docs/running.md", "python"))
    assert "batch size 32" in shell("run", "net.py:make", "-t", "train", "--bs", "32", *QUICK).stdout


def test_the_sweep_file_reads(tmp_path):
    (tmp_path / "night.toml").write_text(block("docs/sweeps.md", "toml"))
    settings = read_settings(tmp_path / "night.toml")
    assert (settings["time_s"], settings["sbatch"]) == (1800, [("mail-type", "FAIL")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_run_commands_are_real(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()
    for arguments in re.findall(r"python run\.py ([\w-][^`#>\n]*)", text):
        assert run_parser().read(list(spelled_out(arguments.split())))


@pytest.mark.parametrize("name", registry.names())
def test_the_table_of_models_has_the_batch_sizes(name):
    sizes = [f"{kind.get('train', '–')}/{kind['eval']}" for kind in registry.metadata_of(name).batch_size.values()]
    assert re.search(rf"\| `{name}` \|.*\| {sizes[0]} \| {sizes[1]} \|", (ROOT / "docs" / "models.md").read_text())
