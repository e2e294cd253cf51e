import json
import os
import random
import shutil
import tarfile
from dataclasses import replace
from itertools import count
from pathlib import Path

import msgspec
import pytest
from commands import QUICK, ROOT
from hypothesis import given
from hypothesis import strategies as st
from reported import real_profile, save_sweep, two_nights
from repositories import Repository
from simulated import Network, failed

import benchsuite
from benchsuite.results import packed, store
from benchsuite.results.spec import RunSpec
from benchsuite.sweep import packing
from benchsuite.sweep.folder import SweepFolder

RELEASED = ROOT / "tests" / "results" / "released"
PACK, PRUNE = ("prune", "--older-than", "0d", "--pack-only"), ("prune", "--older-than", "0d")


def files_in(path):
    files = (file for file in path.rglob("*") if file.is_file() and not file.name.startswith("."))
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


@pytest.fixture
def night(tmp_path):
    """The second of two nights, with every kind of file."""
    folder = SweepFolder(two_nights(tmp_path / "results"))
    folder.store(0, replace(folder.result(0), trace_file=folder.trace_path(0).name))
    folder.trace_path(0).write_text('{"traceEvents": []}')
    folder.log_path(2).write_bytes(b"caf\xe9 ran out of memory\n" * 500)
    for name in ("code/user/caf\udce9.py", "slurm/1_0_log.out", "notes.txt", "comparison.md"):
        (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.path / name).write_text("text")
    return folder


def answers(cli, night):
    """What every command that reads results says."""
    first = night.result_path(0)
    return [
        cli("compare", "1-a", "2-b", expect=3),
        cli("compare", "1-a", "results", expect=3),
        cli("compare", first, first),
        cli("history"),
        cli("report", "results", "--format", "csv"),
        cli("report", "2-b", "--format", "md"),
        cli("report", "2-b", "--baseline", "1-a", "--format", "md"),
        cli("show", first, "--view", "type"),
    ]


def test_a_packed_sweep_gives_the_same_answers_by_the_same_paths(cli, night, tmp_path):
    before, shown = answers(cli, night), cli("show", "latest", "--only-step", "2")
    assert "Packed 2 of 2" in cli(*PACK)
    assert set(files_in(night.path)) == {"plan.sweep", packed.ARCHIVE, packed.OTHER_FILES, "notes.txt", "comparison.md"}
    assert (answers(cli, night), cli("show", "latest", "--only-step", "2")) == (before, shown)
    benchsuite.load_profile(night.result_path(0)).write_trace(tmp_path / "trace")
    assert (tmp_path / "trace").read_text() == '{"traceEvents": []}'
    assert "2 ok, 1 oom" in cli("status", "latest", expect=1)
    assert not night.report.exists()
    assert "Packed 0 of 2" in cli(*PACK)


def test_unpacking_restores_every_byte(night):
    night.result_path(1).write_text('{"schema_version": 2, "rows": [{"a": 1}, {"b": 1.0}]}')
    night.result_path(2).write_bytes(b'{"cut sh\xff')
    (night.path / "logs" / "link").symlink_to("../notes.txt")
    before = files_in(night.path)
    packing.pack(night)
    packing.unpack(night)
    assert files_in(night.path) == before
    assert (night.path / "logs" / "link").is_symlink()


def test_a_released_sweep_is_packed_and_pruned(cli, tmp_path):
    folder = SweepFolder(shutil.copytree(RELEASED / "0.1.0", tmp_path / "results" / "0.1.0"))
    before = folder.results()
    cli(*PACK)
    assert folder.is_packed
    assert folder.results() == before
    cli(*PRUNE)
    assert [(one.timing, one.layer_samples) for one in folder.results().values()] == [
        (one.timing, one.layer_samples) for one in before.values()
    ]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text("ab")
KEYS = st.sampled_from(["a", "b", "$columns"])


@given(st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner)))
def test_any_json_comes_back_from_the_archive(tmp_path_factory, value):
    folder = SweepFolder(save_sweep(tmp_path_factory.mktemp("results"), "1-a", [RunSpec(model="net")]))
    folder.result_path(0).write_bytes(content := msgspec.json.encode(value) + b"\n")
    packing.pack(folder)
    assert not folder.result_path(0).exists()
    assert packed.read_bytes(folder.result_path(0)) == content


class Killed(BaseException):
    pass


def killed_at(step, patch):
    """From that change of the disk on, every change raises, so no cleaning up happens either."""
    steps = count()

    def guarded(change):
        def change_or_die(*arguments, **options):
            if next(steps) >= step:
                raise Killed
            return change(*arguments, **options)

        return change_or_die

    for name in ("unlink", "rmdir", "replace", "fsync"):
        patch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize("work", [packing.pack, packing.unpack])
def test_a_kill_at_any_step_loses_nothing(night, tmp_path, work):
    files, results = files_in(night.path), night.results()
    if work is packing.unpack:
        packing.pack(night)
    for step in count():
        folder = SweepFolder(shutil.copytree(night.path, tmp_path / str(step)))
        with pytest.MonkeyPatch.context() as patch:
            killed_at(step, patch)
            try:
                work(folder)
                break
            except Killed:
                pass
        assert folder.results() == results
        if not packing.is_whole(folder):
            packing.pack(folder)
        assert not (folder.path / "code").exists() or work is packing.unpack
        packing.unpack(folder)
        assert {name: content for name, content in files_in(folder.path).items() if name in files} == files
    assert step > 10


def test_a_full_disk_leaves_the_sweep_as_it_was(cli, night, small_disk):
    disk = small_disk(512)
    copy = Path(shutil.copytree(night.path, disk / "2-b"))
    (copy / ".lock").touch()
    before = files_in(copy)
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free))
    assert "No space left" in cli(*PRUNE, disk, expect=1)
    assert files_in(copy) == before


def test_a_damaged_archive_is_named_and_never_replaced(cli, night):
    cli(*PACK)
    archive, draw = night.path / packed.ARCHIVE, random.Random(0)
    whole, results = archive.read_bytes(), night.results()
    for _ in range(60):
        at = draw.randrange(len(whole))
        archive.unlink()
        archive.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :])
        packed._opened.cache_clear()
        try:
            found = night.results()
        except ValueError as error:
            assert packed.ARCHIVE in str(error)
        else:
            assert found.items() <= results.items()
    archive.write_bytes(whole[:100])
    assert f"{archive} cannot be read" in cli("history")
    assert f"{archive} cannot be read" in cli(*PRUNE, expect=1)
    assert archive.read_bytes() == whole[:100]


def test_a_stray_file_never_costs_a_packed_result(cli, night):
    content = night.result_path(0).read_bytes()
    cli(*PACK)
    for output in (night.result_path(0), night.path / packed.ARCHIVE):
        assert "must not be replaced" in cli("report", "1-a", "--format", "md", "-o", output, expect=2)
    night.result_path(0).write_text("{")
    cli(*PACK)
    packing.unpack(night)
    assert [path.read_bytes() for path in night.path.glob("logs/*.attempt")] == [content]


def test_links_to_results_keep_working(cli, night, tmp_path):
    (tmp_path / "pinned").mkdir()
    (tmp_path / "pinned" / "good.json").symlink_to(night.result_path(0))
    commands = [("compare", old, night.result_path(0)) for old in ("pinned", "pinned/good.json")]
    before = [cli(*command) for command in commands]
    cli(*PACK)
    assert [cli(*command) for command in commands] == before


def test_damaged_logs_do_not_keep_the_results_packed(night):
    results = night.results()
    packing.pack(night)
    others = night.path / packed.OTHER_FILES
    others.write_bytes(others.read_bytes()[:-10])
    packing.unpack(night)
    assert (night.is_packed, night.results(), night.code.exists()) == (False, results, False)
    assert len(list(night.path.glob("damaged-*"))) == 1


def test_pruning_keeps_the_users_logs_and_results_that_it_cannot_read(cli, night):
    (night.path / "logs" / "nvidia-smi.log").write_text("mine")
    night.result_path(1).write_bytes(content := night.result_path(1).read_bytes().replace(b"slow", b"\\udce9"))
    cli(*PRUNE)
    packing.unpack(night)
    assert (night.result_path(1).read_bytes(), (night.path / "logs" / "nvidia-smi.log").read_text()) == (
        content,
        "mine",
    )


def test_an_archive_cannot_write_outside_its_folder(night):
    packing.pack(night)
    with tarfile.open(night.path / packing.OTHER_FILES, "w:xz") as archive:
        archive.add(night.path / "notes.txt", "../escaped")
    with pytest.raises(ValueError, match="outside that folder"):
        packing.unpack(night)
    assert not (night.path.parent / "escaped").exists()


def test_pruning_keeps_what_comparisons_need_and_a_dry_run_changes_nothing(cli, night, tmp_path):
    before, files = answers(cli, night), files_in(tmp_path / "results")
    promised = cli(*PRUNE, "--dry-run")
    assert files_in(tmp_path / "results") == files
    assert cli(*PRUNE).splitlines()[:2] == promised.splitlines()[:2]
    assert answers(cli, night)[:-1] == before[:-1]
    assert "was pruned" in cli("show", night.result_path(0))
    assert "pruned" in cli("status")
    assert "Pruned 0 of 2" in cli(*PRUNE)
    packing.unpack(night)
    assert (night.trace_path(0).exists(), night.log_path(2).exists(), night.result(0).trace_file) == (
        False,
        False,
        None,
    )
    # Two blocks share a layer, and only the samples say so.
    assert night.result(0).profile.samples == real_profile().samples


def test_a_pruned_profile_has_its_layers_and_operators(cli, tmp_path):
    (result,) = store.read(next((RELEASED / "0.1.0-passes").iterdir()))
    folder = SweepFolder(save_sweep(tmp_path / "results", "1-a", [result]))
    cli(*PRUNE)
    profile = folder.result(0).profile
    assert (profile.samples, profile.sites, profile.call_graph) == (None, None, None)
    assert [layer.self_ms for layer in profile.layers] == [layer.self_ms for layer in result.profile.layers]
    assert "aten::relu" in cli("show", "latest", "--view", "operator")
    cli("show", "latest", "--advise")
    assert "was pruned" in cli("show", "latest", "--only-step", "1", expect=2)
    cli("report", "latest")


def test_young_unfinished_and_busy_sweeps_are_left_alone(cli, night, tmp_path):
    unfinished = SweepFolder(save_sweep(tmp_path / "results", "0-z", [Network().result(), RunSpec(model="net")]))
    assert "Pruned 0 of 3" in cli("prune", "--older-than", "1d")
    with night.locked():
        assert f"process {os.getpid()}" in cli(*PRUNE, expect=1)
    assert (unfinished.is_packed, night.is_packed) == (False, False)


@pytest.mark.parametrize("age", [[], ["--older-than", "90"], ["--older-than", "-1d"]])
def test_the_age_must_be_given_with_its_unit(cli, night, age):
    assert "--older-than" in cli("prune", *age, expect=2)


def test_a_sweep_packs_the_old_ones_and_resume_unpacks(shell):
    def old_sweep(name):
        broken = failed(Network().result())
        spec = RunSpec(model="toys.py:fine", processes=1, warmup=1, steps=2, profile="none")
        folder = SweepFolder(
            save_sweep(shell.folder / "results", name, [Network().result(), replace(broken, spec=spec)])
        )
        plan = json.loads((folder.path / "plan.sweep").read_text()) | {"created_at": "2020-01-01T00:00:00Z"}
        plan["entries"][1]["model_file"] = str(shell.folder / "toys.py")
        (folder.path / "plan.sweep").write_text(json.dumps(plan))
        return SweepFolder(folder.path)

    old, sweep = old_sweep("1-a"), ("run", "toys.py:fine", "--bs", "1,2", *QUICK)
    shell(*sweep, "--pack-after", "never")
    assert not old.is_packed
    assert "Packed 1 old sweep(s)" in shell(*sweep).stdout
    assert [folder.is_packed for folder in SweepFolder.all_in(old.path.parent)] == [True, False, False]
    assert not old.pruned.exists()
    shell("resume", "1-a", expect=1)
    assert old.is_packed
    assert "2 ok" in shell("resume", "1-a", "--failed").stdout
    assert not old.is_packed
    assert "Pruned 1 old sweep(s)" in shell(*sweep, "--prune-after", "30d").stdout
    assert old.pruned.exists()


@pytest.mark.parametrize("command", [PACK, PRUNE], ids=["pack", "prune"])
def test_the_user_s_own_files_stay_and_a_private_one_stays_private(cli, night, command):
    own = [night.path / name for name in ("logs/notes.log", "code/patch.py", "slurm/my-job.sh")]
    for path in own:
        path.write_text("mine")
    night.result_path(0).chmod(0o600)
    cli(*command)
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert (night.path / packed.ARCHIVE).stat().st_mode & 0o777 == 0o600
    packing.unpack(night)
    assert [night.result_path(number).stat().st_mode & 0o077 for number in (0, 1)] == [0, 0o044]


def test_a_sweep_that_git_tracks_is_not_packed(cli, tmp_path, monkeypatch):
    repository = Repository(tmp_path / "repository")
    two_nights(repository.path / "results")
    repository.git("add", "results/1-a")
    monkeypatch.chdir(repository.path)
    assert "git tracks" in cli(*PACK, expect=1)
    assert repository.git("diff", "--name-only") == "" and Path("results/2-b", packed.ARCHIVE).exists()
