"""A side runs exactly its version, or is refused with the cause."""

import json
import os
import shutil

import pytest
from commands import python_path
from repositories import NET, SHORT, SIMULATED_TIME, Repository
from training_scripts import training

from benchsuite.versions import code, git

FEW = (*SHORT, "--processes", "2", "--no-profile")
NIGHT = (*SHORT, "--processes", "2", "--baseline", "latest")


def ratio(shell, *arguments, **env):
    shell("ab", *arguments, *FEW, "--json", "out.json", expect=3, **env)
    return round(json.loads((shell.folder / "out.json").read_text())[0]["ratio"], 3)


def test_a_tracked_file_is_the_side_s_own_by_any_path_and_a_folder_beside_the_repository_is_there(shell, repository):
    (shell.folder / "shared.txt").write_text("1")
    old, new = (str(repository.path / name) for name in ("gone/ms.json", "ms.json"))
    reads = f"""import json, os
MS = json.load(open("my repo/ms.json" if os.path.exists({new!r}) else {old!r}))
MS *= int(open(os.path.dirname(__file__) + "/../shared.txt").read())"""
    repository.commit({"net.py": NET, "speed.py": reads, "gone/ms.json": "2"})
    shutil.rmtree(repository.path / "gone")
    repository.commit({"ms.json": "3"})
    repository.write({"ms.json": "12"})
    before = repository.state()
    assert ratio(shell, repository.model, "--a=--rev HEAD~1", "--b=--rev HEAD") == 1.5
    refused = shell("ab", repository.model, "--a=--rev HEAD", "--b=--env A=1", *FEW, "--allow-writes", ".", expect=1)
    assert "ms.json is today's copy" in refused.stdout + refused.stderr and repository.state() == before


def test_an_installed_copy_of_the_repository_s_package_is_refused(shell, repository):
    repository.commit({"net.py": NET, "src/speed/__init__.py": "MS = 1", "pyproject.toml": ""})
    shutil.copytree(repository.path / "src", shell.folder / "site")
    repository.write({"src/speed/__init__.py": "MS = 2"})
    path = python_path(shell.root, shell.folder / "site")
    refused = shell("ab", repository.model, "--a=--rev HEAD", *FEW, PYTHONPATH=path, expect=2)
    assert f"from the installed copy in {shell.folder / 'site' / 'speed'}" in refused.stderr


def test_a_file_and_a_submodule_that_have_moved_are_found(shell, repository, tmp_path):
    library = Repository(tmp_path / "library")
    library.commit({"pause.py": "MS = 1"})
    repository.git("submodule", "add", "--quiet", library.path, "lib")
    repository.commit({"net.py": NET.replace("import speed", "from lib import pause as speed")})
    (repository.path / "bench").mkdir()
    repository.git("mv", "lib", "bench/vendor")
    repository.git("mv", "net.py", "bench/net.py")
    repository.write({"bench/net.py": NET.replace("import speed", "from vendor import pause as speed")})
    repository.commit()
    repository.write({"bench/vendor/pause.py": "MS = 2"})
    assert ratio(shell, f"{repository.path}/bench/net.py:make", "--a=--rev HEAD~1") == 2


def test_a_partial_clone_that_lacks_files_is_refused(repository, tmp_path):
    first = repository.commit({"config.json": "1"})
    repository.commit({"config.json": "2"})
    repository.git("config", "uploadpack.allowFilter", "true")
    repository.git("clone", "--quiet", "--filter=blob:none", repository.path.as_uri(), clone := tmp_path / "clone")
    git.check_out(clone, git.resolve(clone, "HEAD"), tmp_path / "whole")
    with pytest.raises(git.GitError, match=r"is a partial clone, and lacks 1 file"):
        git.check_out(clone, first, tmp_path / "lacking")


@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
@pytest.mark.usefixtures("cache_folder")
def test_an_edit_that_git_status_hides_is_kept(repository, tmp_path, flag):
    repository.speed("MS = 1")
    repository.git("update-index", flag, "speed.py", "net.py")
    repository.write({"speed.py": "MS = 2"})
    kept, source = code.keep(repository.path)
    code.restore(kept, repository.path, tmp_path / "again")
    assert source.dirty and (tmp_path / "again" / "speed.py").read_text() == "MS = 2"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to another user")
def test_a_repository_of_another_owner_is_named(cli, repository, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", os.devnull)
    repository.speed("MS = 1")
    os.chown(repository.path, 65534, 65534)
    assert "safe.directory" in cli("run", repository.model, "--baseline", "latest", expect=2)


def test_a_baseline_that_does_other_work_now_does_not_pass(shell, repository):
    wide = NET.replace("Sequential(*layers)", "Sequential(*layers, torch.nn.Linear(4, int(open('width').read())))")
    (shell.folder / "width").write_text("4")
    repository.commit({"net.py": wide, "speed.py": "MS = 1"})
    shell("run", repository.model, *NIGHT)
    (shell.folder / "width").write_text("8")
    repository.commit({"README": ""})
    printed = " ".join(shell("run", repository.model, *NIGHT, expect=3).stdout.split())
    assert "1 incomparable" in printed and "The baseline had 20 parameters, but its code has 40 now" in printed


def test_unchanged_code_that_is_a_little_slower_in_every_layer_is_reported_on_the_second_night(shell, repository):
    repository.speed("MS = float(open('ms').read())")
    for ms, status, summary in ((10, 0, "1 added"), (12, 0, "the machine was probably slower"), (12, 3, "1 slower")):
        (shell.folder / "ms").write_text(str(ms))
        assert summary in " ".join(shell("run", repository.model, *NIGHT, expect=status).stdout.split())


def test_numpy_reads_the_side_s_own_file_and_a_reader_that_cannot_is_refused(shell, repository):
    path = str(repository.path / "ms.txt")
    repository.commit({"net.py": NET, "speed.py": f"import numpy; MS = float(numpy.loadtxt({path!r}))", "ms.txt": "2"})
    repository.commit({"ms.txt": "6"})
    assert ratio(shell, repository.model, "--a=--rev HEAD~1") == 3
    (shell.folder / "sitecustomize.py").write_text("kept = [open]")
    repository.commit({"speed.py": f"import sitecustomize; MS = float(sitecustomize.kept[0]({path!r}).read())"})
    repository.write({"ms.txt": "7"})
    early = f"--env=PYTHONPATH={python_path(shell.root, shell.folder)}"
    refused = shell("ab", repository.model, "--a=--rev HEAD", early, *FEW, expect=1)
    assert "ms.txt is today's copy" in refused.stdout + refused.stderr


def test_a_module_on_the_python_path_is_of_its_repository(shell, repository):
    repository.commit({"src/team/__init__.py": "", "src/team/train.py": SIMULATED_TIME + training(ms=10)})
    repository.commit({"src/team/train.py": SIMULATED_TIME + training(ms=15)})
    path = python_path(shell.root, repository.path / "src")
    assert ratio(shell, "-m", "team.train", "--a=--rev HEAD~1", PYTHONPATH=path) == 1.5


@pytest.mark.parametrize(("link", "inside"), [("{}", "/ms"), ("{}/ms", "")], ids=["folder", "file"])
def test_a_tracked_link_leads_where_it_did(shell, repository, link, inside):
    (current := repository.path / "current").symlink_to(link.format("v1"))
    reads = f"MS = int(open({str(current) + inside!r}).read())"
    repository.commit({"net.py": NET, "speed.py": reads, "v1/ms": "2", "v2/ms": "5"})
    current.unlink()
    current.symlink_to(link.format("v2"))
    repository.commit({"v1/ms": "3"})
    assert ratio(shell, repository.model, "--a=--rev HEAD~1") == 2.5
