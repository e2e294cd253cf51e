"""Sets up a side that runs a chosen commit, or chosen versions of packages."""

import filecmp
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.results.spec import RunSpec
from benchsuite.runner.messages import Imports, Setup
from benchsuite.versions import builds, cache, code, git, installs, packages
from benchsuite.versions.keeping import moved_file, with_moves
from benchsuite.zoo import registry
from benchsuite.zoo.assets import PACKAGE
from benchsuite.zoo.scripts import MODULE


@dataclass(frozen=True, kw_only=True)
class Version:
    """`repository` is the top folder of the repository of `commit`. `pins` are NAME==VERSION."""

    repository: Path | None = None
    commit: str | None = None
    build: str | None = None
    pins: tuple[str, ...] = ()
    python: str | None = None


def _source_of_module(model: str) -> Path | None:
    """For `-m NAME`, if PYTHONPATH or an editable install leads to its sources. Nothing is imported."""
    found = find_spec(model.removeprefix(MODULE).partition(".")[0]) if model.startswith(MODULE) else None
    return Path(found.origin) if found and found.origin and "-packages/" not in found.origin else None


def repository_for(model: str, own_file: str | None, given: str | None) -> Path:
    """The repository that --repo names, or else the model's own."""
    if given:
        folder = Path(given).expanduser()
        if not folder.is_dir():
            raise UsageError(f"--repo: there is no folder {folder}.")
    elif file := registry.file_of(model, own_file):
        folder = file.resolve().parent
    elif origin := _source_of_module(model):
        folder = origin.resolve().parent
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
            setup = replace(setup, model_file=moved_file(file, top, checkout, version.commit))
        is_imported = any(
            Path(source).is_relative_to(top) for source in packages.import_path(spec.env, spec.interpreter).sources
        )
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
            git.check_out(top, commit, checkout := code.place_for(top, scratch / "code"))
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


def check_not_installed(top: Path, imported: list[str]) -> None:
    """Refuse a side that imports one of its repository's packages from an installed copy of another version."""
    if not any((top / name).is_file() for name in ("pyproject.toml", "setup.py", "setup.cfg")):
        return
    own_packages = {
        marker.parent.name: marker.parent
        for pattern in ("*", "src/*", "lib/*", "python/*")
        for marker in top.glob(f"{pattern}/__init__.py")
        if marker.parent.name not in (*sys.stdlib_module_names, PACKAGE.name)
    }
    for file in (file for file in map(Path, imported) if not file.is_relative_to(cache.root())):
        folder = next(
            (each for each in reversed(file.parents) if each.name in own_packages and _is_top_package(each)), None
        )
        own = folder and own_packages[folder.name] / file.relative_to(folder)
        if folder and own and own.is_file() and not filecmp.cmp(own, file, shallow=False):
            raise UsageError(
                f"The model imports {folder.name} from the installed copy in {folder}, which is of another version."
                " Install it with `pip install -e .`, or add --build 'pip install .'."
            )


def _is_top_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file() and not (folder.parent / "__init__.py").exists()


def check_imports(top: Path | str | None, setup: Setup, imported: list[str]) -> None:
    """Refuse a side that did not really run its commit."""
    if not top:
        return
    for file in shared_imports(setup, imported):
        if file.suffix != ".py":
            raise UsageError(
                f"The model imports {file}, which is built from your checkout. Give a --build that makes it."
            )
    checkout = Path(moves_of(setup)[str(top)])
    check_not_installed(checkout, imported)
    scratch = next(folder.parent for folder in checkout.parents if folder.parent.parent == cache.folder_of("scratch"))
    if not any(Path(file).is_relative_to(scratch) for file in (*imported, setup.model_file or "")):
        raise UsageError(
            f"The model imports nothing that is committed in {top}. Give another --repo, or a --build that installs it."
        )
