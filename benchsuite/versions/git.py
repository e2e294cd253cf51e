"""Reads a git repository, and checks its commits out elsewhere. Nothing here writes to the repository."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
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


@cache
def name_of(top: Path) -> str:
    """The repository's first commit. A shallow clone lacks that, and is known by the path of its `origin`."""
    if _shallow_file(top).exists():
        url = git(top, "config", "--get", "remote.origin.url")
        return "/".join(re.split("[/:]", url.rstrip("/").removesuffix(".git"))[-2:]).rpartition("@")[2]
    return git(top, "rev-list", "--first-parent", "--max-parents=0", "HEAD")[:12]


def hidden_changes(top: Path) -> list[Path]:
    """The changed files that `git status` leaves out, because of --skip-worktree or --assume-unchanged."""
    hidden = {}
    for line in paths(top, "ls-files", "-v", "--stage"):
        about, _, path = line.partition("\t")
        if (about[0] == "S" or about[0].islower()) and (top / path).is_file() and not (top / path).is_symlink():
            hidden[path] = about.split()[2]
    return [top / path for path, blob in hidden.items() if git(top, "hash-object", "--", path) != blob]


def earlier_path(top: Path, commit: str, path: Path) -> Path | None:
    """Where a file was in that commit, if it has been moved since."""
    words = paths(top, "diff", "--name-status", "--find-renames", "--diff-filter=R", "-l0", commit, "--")
    return next((Path(old) for old, new in zip(words[1::3], words[2::3], strict=True) if Path(new) == path), None)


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


def files_of(top: Path, commit: str) -> list[str]:
    """The files that a commit changed. For a merge, that is against its first parent."""
    return paths(top, "diff-tree", "-r", "--name-only", f"{commit}^", commit)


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
    _check_out(top / git(top, "rev-parse", "--git-common-dir"), top, commit, target)


def _check_out(common: Path, live: Path, commit: str, target: Path) -> None:
    """`common` is the repository's own folder, such as .git. `live` is where its files are today, or once were."""
    target.mkdir(parents=True, exist_ok=True)
    git(target, "init", "--quiet", "--template=", *(["--object-format=sha256"] if len(commit) > 40 else []))
    (target / ".git/objects/info").mkdir(parents=True, exist_ok=True)
    (target / ".git/objects/info/alternates").write_bytes(os.fsencode(common / "objects") + b"\n")
    if (common / "shallow").exists():
        shutil.copyfile(common / "shallow", target / ".git/shallow")
    # A build may take its version number from the tags.
    listing = "for-each-ref", "--format=%(objectname) %(refname)%0a", "refs/tags"
    tags = git(target, f"--git-dir={common}", f"--work-tree={target}", *listing)
    (target / ".git/packed-refs").write_bytes(os.fsencode(tags.replace("\n\n", "\n")))
    if any((common / "objects/pack").glob("*.promisor")):
        _check_nothing_is_missing(live, commit, target)
    git(target, "-c", f"lfs.storage={common / 'lfs'}", "checkout", "--quiet", "--detach", commit)
    for path, name, wanted in _submodules(target):
        # git keeps a submodule's objects under its name, which stays the same when its folder is moved or removed.
        if (live / path / ".git").exists():
            _check_out(
                live / path / git(live / path, "rev-parse", "--git-common-dir"), live / path, wanted, target / path
            )
        elif name and (common / "modules" / name / "objects").is_dir():
            _check_out(common / "modules" / name, live / path, wanted, target / path)


def _check_nothing_is_missing(live: Path, commit: str, target: Path) -> None:
    """git would check a partial clone out without the files that it has not fetched."""
    objects = git(target, "rev-list", "--objects", "--missing=print", "--no-walk", commit)
    if missing := len(re.findall(r"^\?", objects, re.MULTILINE)):
        raise GitError(
            f"{live} is a partial clone, and lacks {missing:,} file(s) of {commit[:12]}."
            " Run `git fetch --refetch --no-filter` there."
        )


def _submodules(checkout: Path) -> Iterator[tuple[str, str | None, str]]:
    """The path, the name and the commit of each."""
    if not (checkout / ".gitmodules").exists():
        return
    settings = (line.partition("\n") for line in paths(checkout, "config", "--file", ".gitmodules", "--list"))
    names = {path: key[len("submodule.") : -len(".path")] for key, _, path in settings if key.endswith(".path")}
    for line in paths(checkout, "ls-files", "--stage"):
        about, _, path = line.partition("\t")
        if about.startswith("160000"):
            yield path, names.get(path), about.split()[1]
