"""Keeping a folder of code, and restoring it."""

import shutil

import pytest
from repositories import Repository

from benchsuite.errors import UsageError
from benchsuite.results.result import Source
from benchsuite.versions import code, git

pytestmark = pytest.mark.usefixtures("cache_folder")


def kept(repository):
    return code.keep(repository.path, repository.path / "net.py")


def restored(what, live, target):
    code.restore(what, live, target)
    files = (path for path in target.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(target)): path.read_text() for path in files}


def test_the_source_is_the_commit_the_branch_and_whether_tracked_files_changed(repository):
    commit = repository.commit({"net.py": "1"})
    repository.write({"results/out.json": "[]", "notes.txt": ""})
    assert kept(repository)[1] == Source(commit=commit, dirty=False, branch="main")
    assert kept(repository)[0].copy is None
    repository.git("checkout", "--quiet", "--detach")
    repository.write({"net.py": "2"})
    assert kept(repository)[1] == Source(commit=commit, dirty=True, branch=None)


def test_a_model_that_is_not_committed_is_dirty_and_an_ignored_one_has_no_source(repository):
    repository.write({"net.py": "1"})
    assert kept(repository)[1] is None
    repository.commit({".gitignore": "scratch/"})
    repository.write({"scratch/net.py": "", "my-models/net.py": "new"})
    assert code.keep(repository.path / "scratch", repository.path / "scratch/net.py")[1] is None
    new, source = code.keep(repository.path / "my-models", repository.path / "my-models/net.py")
    repository.write({"my-models/net.py": "later"})
    assert source.dirty
    assert restored(new, repository.path, repository.path.with_name("old"))["my-models/net.py"] == "new"


def test_a_dirty_tree_comes_back_as_it_was_and_the_checkout_is_not_touched(repository, tmp_path):
    repository.commit({"net.py": "1", "gone.py": "", "a b/ü.yaml": "1", ".gitignore": "*.pt"})
    (repository.path / "gone.py").unlink()
    repository.write({"a b/ü.yaml": "2", "layers/new.py": "new", "layers/table.bin": "shared", "weights.pt": "w"})
    what, _ = kept(repository)
    repository.write({"net.py": "3", "a b/ü.yaml": "3", "layers/new.py": "3", "tonight.py": ""})
    repository.git("add", "net.py", "tonight.py")
    before = repository.state()
    assert restored(what, repository.path, tmp_path / "old") == {
        **{"net.py": "1", "a b/ü.yaml": "2", "layers/new.py": "new", ".gitignore": "*.pt"},
        **{"layers/table.bin": "shared", "weights.pt": "w"},
    }
    kept(repository)
    assert repository.state() == before


def test_without_a_repository_the_sources_are_copied_and_data_does_not_count(tmp_path):
    (live := tmp_path / "live").mkdir()
    for name in ("net.py", "data.txt"):
        (live / name).write_text("1")
    first, source = code.keep(live, live / "net.py")
    (live / "data.txt").write_text("2")
    assert (code.keep(live, live / "net.py")[0], source) == (first, None)
    (live / "net.py").write_text("2")
    assert code.keep(live, live / "net.py")[0] != first
    assert restored(first, live, tmp_path / "old") == {"net.py": "1", "data.txt": "2"}


def test_what_cannot_be_restored_says_why(repository, tmp_path, monkeypatch, cache_folder):
    repository.commit({"net.py": "1"})
    repository.write({"net.py": "too long"})
    monkeypatch.setattr(code, "MAX_BYTES", 3)
    large, _ = kept(repository)
    assert large.copy and not (cache_folder / "code").exists()
    with pytest.raises(code.NotKept, match="no copy of the uncommitted files"):
        code.restore(large, repository.path, tmp_path / "a")
    shutil.rmtree(repository.path)
    Repository(repository.path).commit({"net.py": "rewritten"})
    with pytest.raises(code.NotKept, match="has no revision"):
        code.restore(large, repository.path, tmp_path / "b")


def modes_in(folder):
    """The mode of each copied file, or the destination of a link."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.stat().st_mode & 0o777
        for path in files
    }


def test_the_cache_and_a_snapshot_leave_out_the_same_files_and_keep_the_same_modes(repository, tmp_path, cache_folder):
    repository.commit({".gitignore": "local*"})
    copied = {"net.py": 0o600, "pkg/__init__.py": 0o600, "pkg/tool.py": 0o700}
    left_out = ["api_keys.py", "local.py", "local_pkg/__init__.py", "pkg/local.yaml", "pkg/secrets.toml"]
    repository.write(dict.fromkeys([*copied, *left_out], ""))
    (repository.path / "pkg/tool.py").chmod(0o755)
    assert modes_in(cache_folder / "code" / kept(repository)[0].copy / "files/changed") == copied
    code.snapshot(repository.path, tmp_path / "copy", [])
    assert modes_in(tmp_path / "copy") == copied | {name: repository.path / name for name in left_out}


def test_a_snapshot_has_data_extensions_and_ignored_models_but_no_large_data(repository, tmp_path, monkeypatch):
    repository.commit({".gitignore": "*.so\nscratch*"})
    copied = ["pkg/__init__.py", "pkg/words.txt", "pkg/fast.so", "scratch.py", "scratch/__init__.py", "scratch/a.py"]
    copied.append("large/__init__.py")
    repository.write(dict.fromkeys(copied, "") | {"large/words.txt": "too long", "data/a.txt": ""})
    monkeypatch.setattr(code, "MAX_BYTES", 3)
    (folder := tmp_path / "link").symlink_to(repository.path)
    code.snapshot(folder, tmp_path / "copy", [folder / "scratch.py", folder / "scratch/__init__.py"])
    assert modes_in(tmp_path / "copy") == dict.fromkeys(copied, 0o600)
    monkeypatch.setattr(code, "MAX_FILES", 2)
    with pytest.raises(UsageError, match="over 2 files to copy"):
        code.snapshot(folder, tmp_path / "other", [])


def test_a_checkout_has_its_submodules_and_tags_and_runs_no_hook(repository, tmp_path, monkeypatch):
    library = Repository(tmp_path / "library")
    library.commit({"lib.py": "old"})
    repository.git("submodule", "add", library.path, "third")
    old = repository.commit()
    repository.git("tag", "--annotate", "v1", "--message", "One")
    repository.git("tag", "v0")
    repository.write({"third/lib.py": "new"})
    repository.git("-C", "third", "commit", "--all", "--message", "New")
    repository.commit()
    before = repository.state()
    monkeypatch.setenv("GIT_DIR", str(repository.path / ".git"))
    git.check_out(repository.path, old, tmp_path / "old")
    assert (tmp_path / "old/third/lib.py").read_text() == "old"
    assert git.git(tmp_path / "old", "describe") == "v1"
    assert repository.state() == before


def test_a_shallow_clone_is_named_as_the_cause(repository, tmp_path):
    first, *_, last = (repository.commit() for _ in range(4))
    repository.git("branch", "first", first)
    repository.git(
        "clone", "--depth=1", "--no-single-branch", repository.path.as_uri(), shallow := tmp_path / "shallow"
    )
    with pytest.raises(UsageError, match=r"no revision 'HEAD~2'\. It is a shallow clone"):
        git.resolve(shallow, "HEAD~2")
    with pytest.raises(UsageError, match="shallow clone, and lacks commits"):
        git.commits_between(shallow, first, last)
    git.check_out(shallow, last, tmp_path / "out")
    assert git.head(tmp_path / "out")[1] == last
