"""Makes this process import another version of the user's code or packages."""

import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import invalidate_caches
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from benchsuite.runner.messages import Imports
from benchsuite.sandbox.overlay import real

# The modules that were there before the first change.
_earlier: set[str] = set()
# A new interpreter that replaces this process applies them again.
applied: list[Imports] = []


class _Mover:
    """Editable installs and code that edits sys.path also lead to the user's folder, so each module is checked."""

    def __init__(self, moved: Mapping[str, str]) -> None:
        # A virtual environment or the cache may lie inside a moved folder.
        staying = {os.path.realpath(path) for path in (sys.prefix, sys.base_prefix, *moved.values())}
        self._moved = {path: path for path in staying} | dict(moved)

    def place_of(self, path: str) -> str:
        for candidate in map(Path, (os.path.abspath(path), os.path.realpath(path))):  # noqa: PTH100
            for folder in (candidate, *candidate.parents):
                if (target := self._moved.get(str(folder))) is not None:
                    return path if target == str(folder) else str(target / candidate.relative_to(folder))
        return path

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "benchsuite":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Mover) and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        folders = spec.submodule_search_locations
        if folders and (moved := list(map(self.place_of, folders))) != list(folders):
            spec.submodule_search_locations = folders = moved
        if not (spec.has_location and spec.origin) or (origin := self.place_of(spec.origin)) == spec.origin:
            return spec
        if not Path(origin).exists():
            raise ModuleNotFoundError(f"No module named {name!r} in this version", name=name)
        return spec_from_file_location(name, origin, submodule_search_locations=folders)


class _Snapshot:
    """Imports a module from its copy, but leaves its `__file__` as it is. So it finds the files that lie beside it."""

    def __init__(self, copies: str) -> None:
        self._copies = copies

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if not (spec and spec.origin and spec.origin.endswith(".py")):
            return None
        original = spec.origin.removeprefix(self._copies)
        if not os.path.lexists(self._copies + original):
            return None
        spec.origin, spec.loader = original, SourceFileLoader(name, self._copies + original)
        if spec.submodule_search_locations:
            folder = str(Path(original).parent)
            spec.submodule_search_locations = [self._copies + folder, folder]
        return spec


def use_snapshot(file: str, copy: str) -> None:
    """`copy` is that of the model's `file`. Each copy has its original's whole path below one folder."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Snapshot(copy.removesuffix(file)))


def apply(imports: Imports) -> None:
    applied.append(imports)
    _earlier.update(() if _earlier else sys.modules)
    sys.dont_write_bytecode = True  # Leave the user's checkout and the kept packages as they are.
    dropped = [at for at, entry in enumerate(sys.path) if os.path.realpath(entry) in imports.dropped]
    rest = [entry for at, entry in enumerate(sys.path) if at not in dropped]
    first = min(dropped, default=0)
    sys.path[:] = [*rest[:first], *imports.added, *rest[first:]]
    if imports.moved:
        mover = _Mover({path: path for path in imports.added} | imports.moved)
        sys.path[:] = map(mover.place_of, sys.path)
        sys.meta_path.insert(0, mover)
        with suppress(OSError):  # A model may open its settings by a relative path.
            os.chdir(mover.place_of(str(Path.cwd())))
    invalidate_caches()


def forget_shadowed(folder: str) -> None:
    """Let a script import its own `secrets.py` or `profile.py`, although the worker has imported Python's."""
    for module in pkgutil.iter_modules([folder]):
        is_pythons = module.name in sys.stdlib_module_names and module.name not in sys.builtin_module_names
        if is_pythons and not FrozenImporter.find_spec(module.name):
            sys.modules.pop(module.name, None)


def imported_files() -> list[str]:
    """`getattr` would make a lazy module import its parts."""
    modules = (
        item for name, item in sys.modules.copy().items() if name not in _earlier and issubclass(type(item), ModuleType)
    )
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return [_without_links(file) for file in files if isinstance(file, str) and Path(file).is_absolute()]


def _without_links(file: str) -> str:
    """Ask the kernel. In a sandbox, a checkout's links to the user's other files do not look like links."""
    try:
        descriptor = real.open(file, os.O_RDONLY)
        with os.fdopen(descriptor, "rb"):
            return str(real.readlink(f"/proc/self/fd/{descriptor}"))
    except OSError:
        return os.path.realpath(file)
