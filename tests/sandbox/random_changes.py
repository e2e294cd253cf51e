"""Makes seeded, random changes to the files in the working folder, and prints all that it sees meanwhile.

The arguments are the first seed, the number of seeds and, for a sandbox, its empty folder and its allowed paths.
"""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
from pathlib import Path

NAMES = ["a", "b", "c", "a/x", "a/y", "a/deep", "a/deep/z", "b/x", "to_a", "to_a/x", "to_c", "new", "new/x", "a/../c"]
CHANGES = 25


def make_tree(folder):
    (folder / "a" / "deep").mkdir(parents=True)
    (folder / "b").mkdir()
    for name in ("c", "a/x", "a/y", "a/deep/z"):
        (folder / name).write_text(name)
    (folder / "to_a").symlink_to("a")
    (folder / "to_c").symlink_to(folder / "c")


def described(folder):
    """The kind, the rights and the content of each entry."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            mode = path.lstat().st_mode
            content = str(path.readlink()) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            found[str(path.relative_to(folder))] = stat.filemode(mode), content
    return dict(sorted(found.items()))


def write(path, mode):
    with path.open(mode) as file:
        file.write("!")


def listed_from_inside(path):
    before = Path.cwd()
    os.chdir(path)
    try:
        return Path.cwd(), sorted(Path().iterdir())
    finally:
        os.chdir(before)


def in_shell(line):
    return subprocess.run(line, shell=True, capture_output=True, check=False).returncode


ACTIONS = {
    **{f"open {mode}": lambda one, _, mode=mode: write(one, mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda one, _: one.read_text(),
    "mkdir": lambda one, _: one.mkdir(parents=True),
    "unlink": lambda one, _: one.unlink(),
    "rmdir": lambda one, _: one.rmdir(),
    "rmtree": lambda one, _: shutil.rmtree(one),
    "replace": lambda one, other: one.replace(other),
    "copy": shutil.copy2,
    "symlink": lambda one, other: one.symlink_to(other.name),
    "truncate": lambda one, _: os.truncate(one, 1),
    "chmod": lambda one, _: one.is_file() and one.chmod(0o600),
    "resolve": lambda one, _: (os.path.realpath(one), one.exists(), one.is_dir(), os.access(one, os.R_OK)),
    "chdir": lambda one, _: listed_from_inside(one),
    "rm": lambda one, _: in_shell(f"rm -rf {one}"),
    "mkdir -p": lambda one, _: in_shell(f"mkdir -p {one}"),
    "cat": lambda one, _: subprocess.getoutput(f"cat {one}/* 2>/dev/null"),
    "echo": lambda one, _: bool(in_shell(f"echo ! >> {one}")),
}


def change(folder, seed):
    draws = random.Random(seed)
    os.chdir(folder)
    for _ in range(CHANGES):
        action = draws.choice(list(ACTIONS))
        one, other = (draws.choice([Path(), folder]) / draws.choice(NAMES) for _ in range(2))
        try:
            outcome = ACTIONS[action](one, other)
        except OSError as error:
            outcome = errno.errorcode.get(error.errno) if action != "replace" else "an error"
        print(seed, action, one, other, outcome, described(folder))


if __name__ == "__main__":
    top, first, count = Path.cwd(), int(sys.argv[1]), int(sys.argv[2])
    if sys.argv[3:]:
        from benchsuite.sandbox import Sandbox
        from benchsuite.sandbox.process import enter

        enter(Sandbox(allowed=sys.argv[4:]), sys.argv[3])
    for seed in range(first, first + count):
        change(top / str(seed), seed)
