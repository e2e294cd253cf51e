"""Temporary folders that do not outlast a kill, and the shared memory that their processes leave in /dev/shm."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from pathlib import Path

from benchsuite.sandbox.overlay import real

# Hidden, so that nothing there is taken for a result.
PREFIX = ".benchsuite-"
LOCK = ".lock"
SHARED_MEMORY = Path("/dev/shm")
# In a folder: a line for each process that was in its sandbox, and for each piece of shared memory that has a name.
_RECORD = "shared-memory"


def record_shared_memory(folder: str) -> None:
    """torch's names have the number of their process. Python registers its own, to remove them at a normal exit."""
    register = resource_tracker.register

    def add(line: object) -> None:
        with suppress(OSError):
            descriptor = real.open(f"{folder}/{_RECORD}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.write(descriptor, os.fsencode(f"{line}\n"))
            os.close(descriptor)

    def add_and_register(name: str, rtype: str) -> None:
        add(("/sem." if rtype == "semaphore" else "/") + name.lstrip("/"))
        register(name, rtype)

    resource_tracker.register = add_and_register  # type: ignore[assignment]
    os.register_at_fork(after_in_child=lambda: add(os.getpid()))
    add(os.getpid())


def _remove_shared_memory(folder: Path) -> None:
    lines = set(os.fsdecode((folder / _RECORD).read_bytes()).splitlines())
    for path in SHARED_MEMORY.iterdir():
        pid = path.name.split("_")[1] if path.name.startswith("torch_") else None
        if f"/{path.name}" in lines or (pid in lines and not Path(f"/proc/{pid}/fd/1").exists()):
            with suppress(OSError):
                path.unlink()


def remove(folder: Path) -> None:
    """Also what its sandbox left elsewhere: shared memory, and allowed paths that were never made."""
    with suppress(OSError):
        _remove_shared_memory(folder)
    for unused in (Path(os.readlink(marker)) for marker in folder.glob("hidden/*")):
        with suppress(OSError):
            if unused.is_dir():
                unused.rmdir()
            elif not unused.stat().st_size:
                unused.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Some of its folders are read-only.
        for parent, folders, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in folders):
                if not inner.is_symlink():
                    with suppress(OSError):
                        inner.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path | None = None) -> None:
    """Those whose process was killed. The kernel has released their locks."""
    for folder in (parent or Path(tempfile.gettempdir())).glob(f"{PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(folder)


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Only its owner can read it. If this process is killed, `remove_abandoned` finds it."""
    draft = Path(tempfile.mkdtemp(prefix=".", dir=parent)).resolve()
    folder = draft.with_name(PREFIX + draft.name[1:])
    try:
        with (draft / LOCK).open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            draft.rename(folder)  # Without its lock, it would look abandoned.
            yield folder
    finally:
        remove(folder if folder.exists() else draft)
