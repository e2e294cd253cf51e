"""One model with a broken file does not stop a sweep of many."""

import shutil

import pytest
from commands import QUICK, private_zoo
from reported import make_plan

from benchsuite.results.spec import RunSpec
from benchsuite.sweep.plan import Axes

BREAKS = [
    ("metadata.toml", b"description = ", "is not TOML"),
    ("metadata.toml", b"caf\xe9", "is not TOML"),
    ("metadata.toml", b"cpus = 'many'", "cpus must be"),
    ("install.py", b"1 / 0", "ZeroDivisionError"),
]


def zoo_with(folder, name, content):
    good = private_zoo(folder)
    (shutil.copytree(good, good.with_name("broken")) / name).write_bytes(content)
    return good.parent


@pytest.mark.parametrize(("name", "content", "cause"), BREAKS)
def test_it_gets_failed_entries_with_the_cause_unless_it_is_alone(tmp_path, cli, name, content, cause):
    zoo = zoo_with(tmp_path, name, content)
    broken, good = make_plan(Axes(models=["broken", "mlp"], tests=["eval"], models_dir=zoo), RunSpec(model="")).entries
    result = broken.known_result()
    assert (result.status, cause in result.error, good.known_result()) == ("failed", True, None)
    assert cause in cli("run", "--all", "--models-dir", zoo, "--dry-run")
    assert cause not in cli("run", "--all", "--models-dir", zoo, "--skip", "broken", "--dry-run")
    assert cause in cli("run", "broken", "--models-dir", zoo, expect=2)


def test_a_suite_names_a_model_whose_suites_are_unknown(tmp_path, cli):
    printed = cli("run", "--suite", "vision", "--models-dir", zoo_with(tmp_path, *BREAKS[0][:2]), "--dry-run")
    assert ("is not TOML" in printed, "resnet18" in printed) == (True, True)


def test_the_other_models_run(shell):
    shell("run", "broken", "mlp", "--models-dir", zoo_with(shell.folder, *BREAKS[0][:2]), *QUICK, expect=1)
    assert shell.statuses() == ["failed", "ok"]


def test_a_model_s_imports_reach_no_other_model_and_spoil_no_worker(shell):
    """The first one starts OpenMP's threads, for which a fork would wait forever."""
    good = private_zoo(shell.folder)
    source = (good / "__init__.py").read_text()
    start = "import torch; torch.set_num_threads(2); torch.ones(10**6).neg_(); torch.spoiled = True\n"
    (shutil.copytree(good, good.with_name("first")) / "__init__.py").write_text(start + source)
    (good / "__init__.py").write_text(f"import torch; assert not hasattr(torch, 'spoiled')\n{source}")
    shell("run", "first", "mlp", "--models-dir", good.parent, *QUICK, "--threads", 2, "--bs", 4096, "--timeout", 60)
    assert shell.statuses() == ["ok", "ok"]
