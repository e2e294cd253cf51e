"""Checks that the installed libraries meet each other's version requirements, without importing them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion

from benchsuite.machine.finding import Finding

LIBRARIES = ("torch", "torchvision", "torchaudio", "torchtext", "timm", "transformers", "diffusers")


def version_of(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def unmet(
    who: str, requirements: Iterable[str], version_of: Callable[[str], str | None] = version_of
) -> Iterator[Finding]:
    """Ignores a package that is not installed. Importing it gives a clear error anyway."""
    for line in requirements:
        try:
            wanted = Requirement(line)
            found = version_of(wanted.name) if not wanted.marker or wanted.marker.evaluate({"extra": ""}) else None
            if found is None or wanted.specifier.contains(found, prereleases=True):
                continue
        except (InvalidRequirement, InvalidVersion):
            continue
        text = f"{who} needs {wanted.name}{wanted.specifier}, but {found} is installed."
        yield Finding("libraries", "warning", text, "Install compatible versions.")


@cache
def conflicts() -> list[Finding]:
    installed = {name: version for name in LIBRARIES if (version := version_of(name))}
    return [
        finding for name in installed for finding in unmet(f"{name} {installed[name]}", metadata.requires(name) or ())
    ]
