"""What happens to the files and the processes of the user's code, through the commands."""

import fcntl
import io
import json
import os
import sys
import tarfile
from pathlib import Path

import pytest
from commands import QUICK, finish, until
from sandbox.random_changes import described
from training_scripts import HEAD, training

OLD_KERNEL = [sys.executable, str(Path(__file__).with_name("old_kernel.py"))]
NOBODY = 65534
# It can read all files, because Python may be in root's home.
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
AS_NOBODY += [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
# Each writes the number 7 to `path`, and reads it back.
WRITERS = """
import ctypes, io, json, shutil, sqlite3, subprocess, numpy
from pathlib import Path
from safetensors.torch import load_file, save_file

seven = torch.tensor(7)
read = lambda path: int(Path(path).read_text())

def database(path):
    with sqlite3.connect(path) as connection:
        connection.executescript("create table new (n); insert into new values (7)")
    return sqlite3.connect(path).execute("select n from new").fetchone()[0]

def with_shutil(path):
    Path("seven").write_text("7")
    shutil.move("seven", path)
    return read(path)

def in_numpy(path):
    numpy.array([7]).tofile(path)
    return numpy.fromfile(path, int)[0]

def in_child(*command):
    return lambda path: subprocess.run([*command, path], check=True) and read(path)

def in_c(path):
    if ctypes.CDLL(None).creat(path.encode(), 0o644) < 0:
        raise PermissionError

writers = {
    "open": lambda path: open(path, "w").write("7") and read(path),
    "torch.save": lambda path: torch.save(seven, path) or torch.load(path, mmap=True),
    "safetensors": lambda path: save_file({"n": seven}, path) or load_file(path)["n"],
    "numpy": in_numpy,
    "sqlite": database,
    "shutil": with_shutil,
    "python": in_child(sys.executable, "-c", "import sys; open(sys.argv[1], 'w').write('7')"),
    "shell": lambda path: os.system(f"rm -f {path} && echo 7 > {path} 2>/dev/null") or read(path),
    "program": in_child("perl", "-e", "open(F, '>', $ARGV[0]) or die qq($ARGV[0]: $!); print F 7"),
    "FileIO": lambda path: io.FileIO(path, "w").write(b"7") and read(path),
    "C": in_c,
}
outcomes = {}
for name in sys.argv[1:]:
    for path in (f"out/{name}", os.path.abspath(f"out/{name}.2"), f"link/{name}.3", f"out/{name}.new"):
        try:
            outcome = "redirected" if int(writers[name](path)) == 7 else "wrong"
        except (PermissionError, subprocess.CalledProcessError):
            outcome = "stopped"
        outcomes.setdefault(name, set()).add(outcome)
os.makedirs("told", exist_ok=True)
json.dump({name: "/".join(found) for name, found in outcomes.items()}, open("told/outcomes", "w"))
"""
REDIRECTED = ["open", "torch.save", "safetensors", "numpy", "sqlite", "shutil", "python", "shell"]


def users_files(shell):
    return {name: entry for name, entry in described(shell.folder).items() if not name.startswith(("results", "told"))}


@pytest.mark.parametrize("as_nobody", [False, True], ids=["own user", "ordinary user"])
@pytest.mark.parametrize("has_landlock", [True, False], ids=["landlock", "old kernel"])
def test_each_writer(shell, tmp_path_factory, as_nobody, has_landlock):
    expected = dict.fromkeys(REDIRECTED, "redirected")
    expected |= dict.fromkeys(["program", "FileIO", *["C"] * has_landlock], "stopped")
    (shell.folder / "out").mkdir()
    (shell.folder / "link").symlink_to("out")
    for name in (name + suffix for name in expected for suffix in ("", ".2", ".3")):
        (shell.folder / "out" / name).write_text("" if name.startswith("sqlite") else "trained")
    (shell.folder / "train.py").write_text(f"{HEAD}{WRITERS}model = Net()\nwhile True: model(x)")
    shell.launcher = [] if has_landlock else OLD_KERNEL
    if as_nobody:
        if os.geteuid():
            pytest.skip("needs root, to become another user")
        home = tmp_path_factory.mktemp("home")
        for path in (home, shell.folder, *shell.folder.rglob("*")):
            os.lchown(path, NOBODY, NOBODY)
        shell.env |= dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], str(home))
        shell.launcher = [*AS_NOBODY, *shell.launcher]
    before = users_files(shell)
    printed = shell(
        "run", "train.py", *QUICK, "--results-dir", "results", "--allow-writes", "told", "--", *expected
    ).stdout
    assert json.loads((shell.folder / "told" / "outcomes").read_text()) == expected
    assert users_files(shell) == before
    assert "out/program.new: Permission denied" in printed and "--allow-writes" in printed


RESUMES = """
import shutil, tempfile
assert torch.load("out/last.pt") == 100 and os.listdir("logs") == ["old"]
assert all(name.startswith("torchinductor_") for name in os.listdir(tempfile.gettempdir()))
assert os.environ["WANDB_MODE"] == "disabled" and os.environ["COMET_MODE"] == "online"
tempfile.mkstemp()
import tokenizers
open("logs/old", "w").write("new")
(words := tokenizers.Tokenizer(tokenizers.models.WordLevel())).train(["logs/old"])
assert list(words.get_vocab()) == ["new"]
shutil.rmtree("logs")
os.makedirs("logs/today")
os.chdir("logs/today")
os.close(os.open("../../lock", os.O_CREAT | os.O_EXCL))
"""


def finished_training(shell, script):
    import torch

    for name in ("out", "logs"):
        (shell.folder / name).mkdir()
    torch.save(100, shell.folder / "out" / "last.pt")
    (shell.folder / "logs" / "old").write_text("loss")
    (shell.folder / "train.py").write_text(script)
    return users_files(shell)


@pytest.mark.parametrize("command", [("run", "--steps", "5", "--profile"), ("ab", "--steps", "2")], ids=["run", "ab"])
def test_every_process_starts_from_the_same_files(shell, command):
    saving = "torch.save(number, '../../out/last.pt'); assert torch.load('../../out/last.pt') == number"
    before = finished_training(shell, training(RESUMES, after=saving))
    flags = "--processes", "2", "--warmup", "1", "--env", "COMET_MODE=online"
    status = shell.start(*command, "train.py", *flags, WANDB_MODE="online")
    assert "failed" not in "".join(status.communicate()) and status.returncode in (0, 3)
    assert users_files(shell) == before


def test_ranks_share_their_files_and_each_cleans_up(shell):
    script = f"""{HEAD}
torch.distributed.init_process_group("gloo")
if os.environ["RANK"] == "0":
    torch.save(7, "out/last.pt")
torch.distributed.barrier()
assert torch.load("out/last.pt") == 7
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters())
try:
    while True:
        model(x).sum().backward()
        optimizer.step()
finally:
    open("told/" + os.environ["RANK"], "w").close()
"""
    before = finished_training(shell, script)
    (shell.folder / "told").mkdir()
    shell("run", "train.py", "--ranks", "2", *QUICK, "--allow-writes", "told")
    assert users_files(shell) == before and sorted(described(shell.folder / "told")) == ["0", "1"]


def test_a_function_and_an_old_commit_change_nothing(shell, repository):
    net = "import os, shutil, torch\n{}\nmake = lambda _: (torch.nn.Linear(4, 4), torch.ones(1, 4))"
    clear = "shutil.rmtree(out := os.path.dirname(__file__) + '/ckpt'); os.mkdir(out); assert not os.listdir(out)"
    repository.commit({".gitignore": "ckpt/", "net.py": net.format(clear)})
    (folder := Path(repository.model).parent / "ckpt").mkdir()
    (folder / "best.pt").write_text("trained")
    shell("run", repository.model, *QUICK)
    repository.commit({"net.py": net.format("")})
    flags = "--a=--rev HEAD~1", "--processes", "2", "--steps", "2", "--fail-on", "broken", "--json", "ab"
    shell("ab", repository.model, *flags)
    assert json.loads((shell.folder / "ab").read_text())[0]["ratio"]
    assert (folder / "best.pt").read_text() == "trained"


def shared_memory():
    return {path.name for path in Path("/dev/shm").iterdir()}


CLEANS_UP = f"""{HEAD}
import atexit, signal
from multiprocessing import shared_memory
tell = lambda name, text="": open(f"told/{{name}}", "w").write(text)
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
    signal.signal(number, lambda *_: tell("signal"))
atexit.register(tell, "atexit")
torch.multiprocessing.set_sharing_strategy("file_system")
model, memory, shared = Net(), shared_memory.SharedMemory(create=True, size=8), torch.ones(1).share_memory_()
tell("memory", f"{{memory.name}} {{shared.untyped_storage()._share_filename_cpu_()[1].decode()[1:]}}")
os.rename("out/last.pt", "out/aside.pt")
try:
    for x, _ in DataLoader(Samples(), num_workers=1):
        model(x)
        if "hangs" in sys.argv:
            tell("waiting", str(os.getpid()))
            time.sleep(600)
finally:
    tell("finally")
    time.sleep(600 * ("slowly" in sys.argv))
"""


@pytest.mark.parametrize(
    ("ending", "told"),
    [("done", {"atexit", "finally"}), ("hangs", {"atexit", "finally", "waiting"}), ("slowly", {"finally"})],
)
def test_a_script_cleans_up_within_its_grace_time_and_gets_no_signal_of_its_own(shell, ending, told):
    before = finished_training(shell, CLEANS_UP)
    (shell.folder / "told").mkdir()
    flags = ["--timeout", "3"] if ending == "hangs" else []
    shell("run", "train.py", *QUICK, *flags, "--allow-writes", "told", "--", ending, expect=int(ending == "hangs"))
    assert users_files(shell) == before and described(shell.folder / "told").keys() == {"memory", *told}
    assert shared_memory().isdisjoint((shell.folder / "told" / "memory").read_text().split())


def test_after_kill_9_nothing_is_harmed_and_the_next_command_clears_the_rest(shell, tmp_path_factory):
    before = finished_training(shell, CLEANS_UP)
    (shell.folder / "told").mkdir()
    shell.env["TMPDIR"] = str(temporary := tmp_path_factory.mktemp("t"))
    shell.start("run", "train.py", *QUICK, "--allow-writes", "told", "--", "hangs")
    shell.reached("told/waiting")
    for action in ("suspend", "kill"):
        for process in shell.survivors():
            getattr(process, action)()
    for file in temporary.glob(".benchsuite-*/.lock"):
        with file.open() as lock:  # A killed process takes a moment to release it.
            fcntl.flock(lock, fcntl.LOCK_EX)
    names = (shell.folder / "told" / "memory").read_text().split()
    assert users_files(shell) == before and list(temporary.glob(".benchsuite-*")) and shared_memory() >= {*names}
    shell("status")
    assert not list(temporary.glob(".benchsuite-*")) and shared_memory().isdisjoint(names)


def test_prepared_data_is_kept_only_where_that_is_allowed(shell):
    prepare = "os.path.exists('data') or (os.mkdir('data'), torch.save(torch.ones(10**7), 'data/all.pt'))"
    (shell.folder / "train.py").write_text(training(prepare))
    assert f"add --allow-writes {shell.folder / 'data'}." in shell("run", "train.py", *QUICK).stdout
    assert not (shell.folder / "data").exists()
    assert (
        "--allow-writes" not in shell("run", "train.py", *QUICK, "--allow-writes=data", "--allow-writes=unused").stdout
    )
    assert (shell.folder / "data" / "all.pt").stat().st_size > 4e7 and not (shell.folder / "unused").exists()
    (shell.folder / "train.py").write_text(training("import shutil; shutil.move('data', 'backup')"))
    assert "would lose it" in shell("run", "train.py", *QUICK, "--allow-writes=data", expect=1).stderr
    assert (shell.folder / "data" / "all.pt").exists()


def test_a_build_writes_only_to_its_checkout_and_ends_with_the_command(shell, repository):
    repository.commit({"net.py": "import torch\nmake = lambda _: (torch.nn.Linear(4, 4), torch.ones(1, 4))"})
    (shell.folder / "told").mkdir()
    flags = "ab", repository.model, "--a=--rev HEAD", "--allow-writes", "told", "--build"
    failed = finish(shell.start(*flags, f"touch own && rm {shell.folder}/toys.py"), expect=1).stderr
    assert "toys.py" in failed and "--allow-writes" in failed and (shell.folder / "toys.py").exists()
    command = shell.start(*flags, f"echo $$ > {shell.folder}/told/building; sleep 600")
    shell.reached("told/building")
    command.kill()
    until(lambda: not shell.survivors(), seconds=20)


def test_a_compiler_can_use_its_cache(shell):
    (shell.folder / "net.py").write_text("import torch\nmake = lambda _: (torch.nn.GELU(), torch.ones(1, 4))")
    shell.launcher = OLD_KERNEL
    shell("run", "net.py:make", "--compile", *QUICK, TORCHINDUCTOR_CACHE_DIR=str(shell.folder / "inductor"))
    assert list((shell.folder / "inductor").rglob("*.so")) and shell.results()[0]["compilation"]["graphs"] == 1


def test_tar_extracts_over_the_user_s_files_without_changing_them(shell):
    extract = "import subprocess; subprocess.run('tar -xf logs.tar -C logs', shell=True, check=True)\n"
    extract += "assert open('logs/old').read() == 'new' and subprocess.run(['rm', 'logs/old']).args[1] == 'logs/old'"
    with tarfile.open(shell.folder / "logs.tar", "w") as archive:
        (member := tarfile.TarInfo("old")).size = 3
        archive.addfile(member, io.BytesIO(b"new"))
    before = finished_training(shell, training(extract))
    shell("run", "train.py", *QUICK)
    assert users_files(shell) == before


def test_formatting_the_stack_does_not_search_the_overlay(shell):
    (shell.folder / "train.py").write_text(
        training(
            before="""
import cProfile, inspect, pathlib, pstats, traceback
pathlib.Path("made.py").write_text("def made(): return 7")
import made
traceback.format_stack()
with cProfile.Profile() as profile:
    traceback.format_stack()
assert not any("overlay" in file for file, _, _ in pstats.Stats(profile).stats)
assert "return 7" in inspect.getsource(made.made)
"""
        )
    )
    shell("run", "train.py", *QUICK)
    assert shell.statuses() == ["ok"]
