"""Reads a git repository, and checks its commits out elsewhere. Nothing here writes to the repository."""

import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.versions.cache import CacheFull, says_full

MAX_COMMITS = 10_000
# Inside a git hook, these would point every command at the user's repository.
_REPOSITORY_VARIABLES = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_PREFIX"),
    *("GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_SHALLOW_FILE", "GIT_GRAFT_FILE"),
)
_UNSHALLOW = "Run `git fetch --unshallow`, or set `fetch-depth: 0` in a GitHub workflow."


class GitError(BenchsuiteError):
    pass


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}


def git(folder: Path, *arguments: str, given: bytes = b"") -> str:
    command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-C", str(folder), *arguments]
    env = environment() | {"LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(command, env=env, input=given, capture_output=True, check=False)
    except FileNotFoundError:
        raise GitError("git is not installed.") from None
    if done.returncode:
        errors = os.fsdecode(done.stderr).strip()
        if says_full(errors) or ("unable to write" in errors and shutil.disk_usage(folder).free < 2**20):
            raise CacheFull
        raise GitError(f"git {arguments[0]}: {errors.partition(chr(10))[0].removeprefix('fatal: ')}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def paths(folder: Path, *arguments: str) -> list[str]:
    return list(filter(None, git(folder, arguments[0], "-z", *arguments[1:]).split("\0")))


def head(folder: Path) -> tuple[Path, str, str | None]:
    """The top folder of the repository, its commit and its branch."""
    lines = git(folder, "rev-parse", "--show-toplevel", "HEAD", "--symbolic-full-name", "HEAD")
    top, commit, branch = lines.rsplit("\n", 2)
    return Path(top), commit, None if branch == "HEAD" else branch.removeprefix("refs/heads/")


def ignored(folder: Path, some: list[Path]) -> set[Path]:
    with suppress(GitError):  # It also fails if none is ignored.
        if some:
            found = git(folder, "check-ignore", "-z", "--stdin", given=b"\0".join(map(os.fsencode, some)))
            return set(map(Path, filter(None, found.split("\0"))))
    return set()


@cache
def order_of(top: Path, commit: str) -> tuple[int, int]:
    """The commit's time and its number of ancestors, by which commits are sorted."""
    seconds = git(top, "log", "-1", "--no-show-signature", "--format=%ct", commit)
    return int(seconds), int(git(top, "rev-list", "--count", commit))


def subject_of(top: Path, commit: str) -> str:
    return git(top, "log", "-1", "--no-show-signature", "--format=%s (%an, %cs)", commit)


def _shallow_file(top: Path) -> Path:
    return top / git(top, "rev-parse", "--git-path", "shallow")


def resolve(top: Path, revision: str) -> str:
    """The full hash of a commit."""
    try:
        return git(top, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    except GitError:
        hint = f" It is a shallow clone. {_UNSHALLOW}" if _shallow_file(top).exists() else ""
        raise UsageError(f"The repository {top} has no revision {revision!r}.{hint}") from None


def commits_between(top: Path, good: str, bad: str) -> dict[str, list[str]]:
    """Each commit after `good` up to `bad`, with its parents. Parents come before their children."""
    lines = git(top, "rev-list", "--topo-order", "--parents", f"--max-count={MAX_COMMITS + 1}", bad, f"^{good}")
    commits = {commit: parents for commit, *parents in map(str.split, reversed(lines.splitlines()))}
    if len(commits) > MAX_COMMITS:
        raise UsageError(f"There are over {MAX_COMMITS:,} commits between --good and --bad. Choose closer ones.")
    shallow = _shallow_file(top)
    if shallow.exists() and commits.keys() & shallow.read_text().split():
        raise UsageError(f"{top} is a shallow clone, and lacks commits between --good and --bad. {_UNSHALLOW}")
    if not commits:
        raise UsageError("--bad must be a later commit than --good.")
    if not any(good in parents for parents in commits.values()):
        raise UsageError("--good is not an ancestor of --bad. `git merge-base` finds their last common commit.")
    return commits


def check_out(top: Path, commit: str, target: Path) -> None:
    """Make a repository that borrows the objects of `top`. Unlike a worktree, it leaves no trace there."""
    target.mkdir(parents=True, exist_ok=True)
    common = top / git(top, "rev-parse", "--git-common-dir")
    git(target, "init", "--quiet", "--template=", *(["--object-format=sha256"] if len(commit) > 40 else []))
    (target / ".git/objects/info").mkdir(parents=True, exist_ok=True)
    (target / ".git/objects/info/alternates").write_bytes(os.fsencode(common / "objects") + b"\n")
    if _shallow_file(top).exists():
        shutil.copyfile(_shallow_file(top), target / ".git/shallow")
    # A build may take its version number from the tags.
    (target / ".git/packed-refs").write_bytes(
        os.fsencode(git(top, "for-each-ref", "--format=%(objectname) %(refname)%0a", "refs/tags").replace("\n\n", "\n"))
    )
    git(target, "-c", f"lfs.storage={common / 'lfs'}", "checkout", "--quiet", "--detach", commit)
    if (target / ".gitmodules").exists():
        for line in paths(target, "ls-files", "--stage"):
            about, _, path = line.partition("\t")
            if about.startswith("160000") and (top / path / ".git").exists():
                check_out(top / path, about.split()[1], target / path)
