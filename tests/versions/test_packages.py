"""The cache, kept packages, and installing other versions."""

import os
import subprocess
import sys
import time

import pytest
from repositories import leftovers, wheels

from benchsuite.errors import UsageError
from benchsuite.versions import cache, installs, packages


def site(folder, size=10):
    (folder / "lib-1.dist-info").mkdir(parents=True)
    (folder / "lib.py").write_bytes(b"#" * size)
    return folder


def test_packages_are_hard_links_that_outlive_an_upgrade_but_not_a_rewrite(tmp_path, cache_folder):
    live = site(tmp_path / "site")
    (live / "elsewhere").symlink_to(site(tmp_path / "conda"))
    (live / "loop").symlink_to(live)
    name, problem = packages.keep(str(live), may_copy=False)
    copy = cache_folder / "packages" / name / "files"
    assert problem is None and (copy / "lib.py").samefile(live / "lib.py")
    (live / "__pycache__").mkdir()
    (live / "__pycache__/lib.pyc").touch()
    assert packages.fingerprint(str(live)) == name

    (live / "lib.py").unlink()
    (live / "lib.py").write_text("upgraded")
    assert packages.fingerprint(str(copy)) == name != packages.fingerprint(str(live))
    (tmp_path / "conda/lib.py").write_text("rewritten in place")
    assert packages.fingerprint(str(copy)) != name


def test_another_disk_gets_a_copy_only_if_it_is_wanted_and_fits(tmp_path, small_disk, monkeypatch):
    monkeypatch.setenv("BENCHSUITE_CACHE", str(disk := small_disk(256)))
    monkeypatch.setattr(packages, "SPARE_BYTES", 0)
    small, large = site(tmp_path / "small"), site(tmp_path / "large", 2**20)
    assert not cache.has("packages", packages.keep(str(small), may_copy=False)[0])
    assert "is full" in packages.keep(str(large), may_copy=True)[1]
    assert [path for path in disk.rglob("*") if path.is_file() and path.name != ".lock"] == []
    name, _ = packages.keep(str(small), may_copy=True)
    assert packages.fingerprint(str(disk / "versions/packages" / name / "files")) == name


def test_the_entries_used_longest_ago_go_first_unless_they_are_in_use(cache_folder, monkeypatch):
    monkeypatch.setitem(cache.MAX_ENTRIES, "packages", 2)

    def after_adding(name):
        time.sleep(0.02)
        cache.add("packages", name, lambda folder: (folder / "file").touch())
        time.sleep(0.02)
        return "".join(sorted(path.name for path in (cache_folder / "packages").glob("[!.]*")))

    assert [after_adding(name) for name in "abac"] == ["a", "ab", "ab", "ac"]
    with cache.using("packages", "a"):
        assert [after_adding(name) for name in "de"] == ["ad", "ade"]
    assert after_adding("f") == "ef"
    assert leftovers(cache_folder) == []


def test_the_scratch_folder_of_a_killed_process_is_removed_but_not_that_of_a_live_one(cache_folder):
    script = "import os; from benchsuite.versions import cache; held = cache.scratch(); held.__enter__(); os._exit(0)"
    with cache.scratch() as live:
        subprocess.run([sys.executable, "-c", script], check=True)
        assert len(leftovers(cache_folder)) == 2
        with cache.scratch():
            assert live.exists()
        assert leftovers(cache_folder) == [live.parent]


def test_editable_installs_and_pythonpath_are_sources(tmp_path):
    live = site(tmp_path / "site")
    for name in ("my lib", "plain"):
        (tmp_path / name).mkdir()
    origin = f'{{"url": "{(tmp_path / "my lib").as_uri()}", "dir_info": {{"editable": true}}}}'
    (live / "lib-1.dist-info/direct_url.json").write_text(origin)
    found = packages.import_path({"PYTHONPATH": os.pathsep.join(map(str, [live, tmp_path / "plain"]))})
    assert (found.packages[0], found.sources) == (str(live), [str(tmp_path / "plain"), str(tmp_path / "my lib")])


@pytest.mark.slow
def test_pip_lists_versions_and_a_missing_one_leaves_nothing(tmp_path, cache_folder, monkeypatch):
    for name, value in wheels(tmp_path / "wheels", dict.fromkeys(["0.9", "1.0", "1.2rc1", "1.2", "1.10"], "")).items():
        monkeypatch.setenv(name, value)
    assert installs.versions_between("speed", "1.0+cpu", "1.10") == ["1.0", "1.2", "1.10"]
    with pytest.raises(UsageError, match=r"no speed==3.0 .* The newest are .*1.10"):
        installs.versions_between("speed", "1.0", "3.0")
    with (
        pytest.raises(UsageError, match=r"no speed==3.0 .* The newest are .*1.10"),
        installs.installed(["speed==3.0"], None, print),
    ):
        pytest.fail("it was installed")
    assert leftovers(cache_folder) == []


def test_another_torch_brings_the_torchvision_that_needs_it():
    assert "torchvision" in installs._companions(["torch==2.0.0"])
    assert "torchvision" not in installs._companions(["torch==2.0.0", "torchvision==0.15.1"])


def test_only_a_sweep_s_first_job_tries_a_copy_that_does_not_fit(tmp_path, small_disk, monkeypatch):
    monkeypatch.setenv("BENCHSUITE_CACHE", str(small_disk(256)))
    monkeypatch.setattr(packages, "SPARE_BYTES", 0)
    large, tries, add = str(site(tmp_path / "large", 2**20)), [], cache.add
    monkeypatch.setattr(cache, "add", lambda *arguments: tries.append(1) or add(*arguments))
    for sweep, total in (("monday", 1), ("monday", 1), ("tuesday", 2)):
        assert "is full" in packages.keep(large, may_copy=True, sweep=sweep)[1] and len(tries) == total


def test_large_copies_of_code_share_a_limit_in_bytes(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CODE_BYTES", 2_500_000)
    for name, size in zip("abcde", (10, 10**6, 10**6, 10**6, 10**6), strict=True):
        cache.add("code", name, lambda folder, size=size: (folder / "file").write_bytes(bytes(size)))
        time.sleep(0.02)
    assert sorted(path.name for path in (cache_folder / "code").glob("[!.]*")) == ["a", "d", "e"]
