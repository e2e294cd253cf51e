"""Sets up a side that runs a chosen commit, or chosen versions of packages."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.results.spec import RunSpec
from benchsuite.runner.messages import Imports, Setup
from benchsuite.versions import builds, cache, code, git, installs, packages
from benchsuite.versions.keeping import moved_file, with_moves
from benchsuite.zoo import registry
from benchsuite.zoo.assets import PACKAGE


@dataclass(frozen=True, kw_only=True)
class Version:
    """`repository` is the top folder of the repository of `commit`. `pins` are NAME==VERSION."""

    repository: Path | None = None
    commit: str | None = None
    build: str | None = None
    pins: tuple[str, ...] = ()
    python: str | None = None


def repository_for(model: str, own_file: str | None, given: str | None) -> Path:
    """The repository that --repo names, or else the model's own."""
    if given:
        folder = Path(given).expanduser()
        if not folder.is_dir():
            raise UsageError(f"--repo: there is no folder {folder}.")
    elif file := registry.file_of(model, own_file):
        folder = file.resolve().parent
    else:
        raise UsageError(f"{model} comes from a library. Give --repo with a clone of that library.")
    try:
        return git.head(folder)[0]
    except git.GitError as error:
        raise UsageError(f"{folder} is not in a git repository with commits ({error}). Name one with --repo.") from None


class Versions(ExitStack):
    """Each version is made once, and lasts until this is closed."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note
        self._checkouts: dict[Version, tuple[Path, str | None]] = {}
        self._installs: dict[Version, Path] = {}

    def setup(self, version: Version, spec: RunSpec, own_file: str | None) -> Setup:
        """Raises BuildFailed and InstallFailed, or UsageError for a version that does not exist."""
        folder = str(Path.cwd()) if own_file or spec.kind == "script" else None
        setup, added = Setup(model_file=own_file, python=version.python, working_folder=folder), []
        if version.pins:
            if version not in self._installs:
                self._installs[version] = self.enter_context(
                    installs.installed(version.pins, version.python, self._note)
                )
            added.append(str(self._installs[version]))
        if not (top := version.repository):
            return replace(setup, libraries=Imports(added=added) if added else None)
        checkout, python = self._checkout(version, spec)
        file = registry.file_of(spec.model, own_file)
        if holds_model := bool(file and file.resolve().is_relative_to(top)):
            assert file is not None
            setup = replace(setup, model_file=moved_file(file, top, checkout))
        is_imported = any(Path(source).is_relative_to(top) for source in packages.import_path(spec.env).sources)
        if not (holds_model or is_imported or version.build):  # A clone of a library that is installed from a wheel.
            added.append(str(checkout / "src" if (checkout / "src").is_dir() else checkout))
        libraries = Imports(added=added) if added or not holds_model or version.python else None
        setup = replace(setup, python=python or version.python, libraries=libraries)
        return with_moves(setup, spec, {str(top): str(checkout)})

    def _checkout(self, version: Version, spec: RunSpec) -> tuple[Path, str | None]:
        top, commit = version.repository, version.commit
        assert top and commit
        if version not in self._checkouts:
            scratch, python = self.enter_context(cache.scratch()), None
            git.check_out(top, commit, checkout := scratch / "code" / top.name)
            if version.build:  # With links to the user's build folders, the build would write into those.
                self._note(f"Building {commit[:12]}.")
                python = builds.build(version.build, checkout, scratch, spec.allow_writes)
            code.share_other_files(top, checkout, in_repository=True)
            self._checkouts[version] = checkout, python
        return self._checkouts[version]


def moves_of(setup: Setup) -> dict[str, str]:
    return setup.code.moved | (setup.libraries.moved if setup.libraries else {})


def shared_imports(setup: Setup, imported: list[str]) -> list[Path]:
    """The files that a side imported from a moved folder's current version, because no version has them."""
    folders = [Path(folder) for folder, target in moves_of(setup).items() if folder != target]
    others = [cache.root(), *map(Path, packages.import_path({}).packages), PACKAGE]
    inside = (file for file in map(Path, imported) if any(map(file.is_relative_to, folders)))
    return [file for file in inside if not any(map(file.is_relative_to, others))]


def check_imports(top: Path | str | None, setup: Setup, imported: list[str]) -> None:
    """Refuse a side that did not really run its commit."""
    if not top:
        return
    for file in shared_imports(setup, imported):
        if file.suffix != ".py":
            raise UsageError(
                f"The model imports {file}, which is built from your checkout. Give a --build that makes it."
            )
    scratch = Path(moves_of(setup)[str(top)]).parents[1]
    if not any(Path(file).is_relative_to(scratch) for file in (*imported, setup.model_file or "")):
        raise UsageError(
            f"The model imports nothing that is committed in {top}. Give another --repo, or a --build that installs it."
        )
