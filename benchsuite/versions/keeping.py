"""Keeps what a run uses, and later sets it up again as a side."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from benchsuite.results.result import Code, Kept, Result, Source
from benchsuite.results.spec import RunSpec
from benchsuite.runner.messages import Imports, Setup
from benchsuite.versions import cache, code, git, packages
from benchsuite.versions.code import NotKept
from benchsuite.zoo import registry


def keep_model(model: str, own_file: str | None) -> tuple[Kept, Source | None]:
    """Of benchsuite's own zoo only the model's folder is kept, because both sides use the current benchsuite."""
    if (file := registry.file_of(model, own_file)) is None:
        return Kept(), None
    is_private = bool(own_file and not registry.user_file(model))
    with suppress(OSError, git.GitError):
        kept, source = code.keep(file.parents[is_private], file, whole_repository=bool(own_file))
        order = git.order_of(file.resolve().parent, source.commit) if source else None
        return Kept(model=kept, commit_order=order), source
    return Kept(), None


def keep_libraries(
    kept: Kept, spec: RunSpec, *, with_packages: bool, may_copy: bool, sweep: str = ""
) -> tuple[Kept, list[str]]:
    """Also returns why the packages could not be kept. Without `may_copy`, they are only linked."""
    path, libraries = packages.import_path(spec.env, spec.interpreter), {}
    for folder in map(Path, path.sources):
        if not (kept.model and folder.is_relative_to(kept.model.folder)):
            with suppress(OSError, git.GitError):
                library, _ = code.keep(folder)
                libraries[library.folder] = library
    kept = replace(kept, libraries=list(libraries.values()))
    if not with_packages:
        return kept, []
    copies = {folder: packages.keep(folder, may_copy=may_copy, sweep=sweep) for folder in path.packages}
    kept = replace(kept, packages={folder: name for folder, (name, _) in copies.items()})
    return kept, [problem for _, problem in copies.values() if problem]


def changed_code(old: Kept, new: Kept) -> list[tuple[Code, Code]]:
    """The model's folder may be in another place each night, as on a CI runner."""
    before = {library.folder: library for library in old.libraries}
    both = [(old.model, new.model), *((before.get(library.folder), library) for library in new.libraries)]
    return [(was, now) for was, now in both if was and now and (was.commit, was.copy) != (now.commit, now.copy)]


def _packages_differ(old: Result, new: Result) -> bool:
    if old.kept and new.kept and old.kept.packages is not None and new.kept.packages is not None:
        return list(old.kept.packages.values()) != list(new.kept.packages.values())
    return bool(old.machine and new.machine and old.machine.packages != new.machine.packages)


def differ(old: Result, new: Result) -> bool:
    """True also if that is not known."""
    return not (old.kept and new.kept) or bool(changed_code(old.kept, new.kept)) or _packages_differ(old, new)


def moved_file(file: Path, folder: Path, target: Path, commit: str | None) -> str:
    """Where `file` is when `folder`, which has no links in its path, is replaced by `target`."""
    inside = file.parent.resolve() / file.name
    path = (inside if inside.is_relative_to(folder) else file.resolve()).relative_to(folder)
    if commit and not (target / path).exists():
        if (earlier := git.earlier_path(folder, commit, path)) is None:
            raise NotKept(f"{commit[:12]} has no {path}. The file was added later, or it had another path and content.")
        path = earlier
    return str(target / path)


def with_moves(setup: Setup, spec: RunSpec, moved: dict[str, str]) -> Setup:
    """A folder that torch or its libraries could import from must move before they are imported."""
    for live, target in moved.items():
        differing = code.other_versions(Path(live), Path(target), is_whole=Path(target, ".git").exists())
        setup = replace(setup, other_versions=setup.other_versions | differing)
    sources = packages.import_path(spec.env, spec.interpreter).sources
    if setup.libraries or any(Path(source).is_relative_to(folder) for source in sources for folder in moved):
        libraries = setup.libraries or Imports()
        return replace(setup, libraries=replace(libraries, moved=libraries.moved | moved))
    return replace(setup, code=Imports(moved=moved))


def _old_packages(old: Result, new: Result, stack: ExitStack) -> Imports:
    assert old.kept and new.kept and old.machine and new.machine
    if old.kept.packages is None:
        raise NotKept("The baseline's packages were not kept, because it was a quick run.")
    if (old.machine.python or "").split(".")[:2] != (new.machine.python or "").split(".")[:2]:
        raise NotKept(f"The baseline's packages are for Python {old.machine.python}.")
    live = packages.import_path(new.spec.env, new.spec.interpreter).packages
    unchanged = {name: folder for folder, name in (new.kept.packages or {}).items()}
    places = {}
    for folder, name in old.kept.packages.items():
        place = unchanged.get(name) or stack.enter_context(cache.using("packages", name))
        if place is None:
            raise NotKept(
                f"The cache has no copy of the baseline's packages in {folder}. It was removed, or could not be made."
            )
        if name not in unchanged and packages.fingerprint(str(place)) != name:
            raise NotKept(f"Files in {folder} were rewritten in place, which also changed the kept hard links.")
        places[folder] = str(place)
    return Imports(moved=places, dropped=live, added=list(places.values()))


@contextmanager
def restored(old: Result, new: Result, own_file: str | None) -> Iterator[Setup]:
    """The code and the packages of `old`. Raises NotKept or CacheFull."""
    if not (old.kept and new.kept):
        raise NotKept("The baseline is from a release of benchsuite that kept no code.")
    with ExitStack() as stack:
        setup = Setup(
            model_file=own_file, libraries=_old_packages(old, new, stack) if _packages_differ(old, new) else None
        )
        scratch, moved = stack.enter_context(cache.scratch()), {}
        for number, (was, now) in enumerate(changed_code(old.kept, new.kept)):
            live = Path(now.folder)
            moved[now.folder] = str(target := code.place_for(live, scratch / str(number)))
            code.restore(was, live, target)
            if now is new.kept.model and (file := registry.file_of(new.spec.model, own_file)):
                setup = replace(setup, model_file=moved_file(file, live, target, was.commit))
        yield with_moves(setup, new.spec, moved)


@contextmanager
def as_submitted(kept: Kept, spec: RunSpec, snapshot: Setup) -> Iterator[Setup]:
    """The user's code as it was when its Slurm job was submitted. Raises NotKept or CacheFull.

    The snapshot has only the code beside the model's file. So if the repository has changed, its version is restored.
    """
    assert snapshot.model_file and snapshot.model_copy
    was, now = kept.model, keep_model(spec.model, snapshot.model_file)[0].model
    if was and now and was.commit and now.commit and was != now:
        with cache.scratch() as scratch:
            code.restore(was, live := Path(now.folder), target := code.place_for(live, scratch))
            file = moved_file(Path(snapshot.model_file), live, target, was.commit)
            yield with_moves(replace(snapshot, model_file=file, model_copy=None), spec, {now.folder: str(target)})
    else:
        copies = Path(snapshot.model_copy.removesuffix(snapshot.model_file))
        yield replace(snapshot, other_versions=code.other_versions(Path("/"), copies, is_whole=False))
