"""Finds models by name. Only `load_model_by_name` imports one."""

import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.zoo.assets import PACKAGE
from benchsuite.zoo.hooks import Needs, read_hook
from benchsuite.zoo.metadata import OF_USER_MODEL, Metadata, read_metadata

if TYPE_CHECKING:
    from benchsuite.zoo.model import Model

# Inside the package in a wheel, and beside it in a checkout.
MODELS = PACKAGE / "models" if (PACKAGE / "models").is_dir() else PACKAGE.parent / "models"


@cache
def names() -> list[str]:
    return sorted((path.parent.name for path in MODELS.glob("*/metadata.toml")), key=str.lower)


def folder_of(name: str) -> Path:
    if name not in names():
        hint = did_you_mean(name, names()) or " `benchsuite run --list` shows the zoo."
        if name.endswith(".py"):
            hint = f" For a module of your own, write {name}:FUNCTION."
        raise UsageError(f"There is no model {name!r}.{hint}")
    return MODELS / name


def user_file(name: str) -> Path | None:
    """The file in a name of the form FILE.py:FUNCTION."""
    file = name.rpartition(":")[0]
    return Path(file).expanduser().absolute() if file.endswith(".py") else None


@cache
def metadata_of(name: str) -> Metadata:
    return OF_USER_MODEL if user_file(name) else read_metadata(folder_of(name))


def needs_of(name: str) -> Needs:
    return Needs() if user_file(name) else read_hook(folder_of(name))


def suite(name: str) -> list[str]:
    """A domain is a suite too."""
    suites = {model: [metadata_of(model).domain, *metadata_of(model).suites] for model in names()}
    members = [model for model, its_suites in suites.items() if name in its_suites]
    if not members:
        known = sorted({known for its_suites in suites.values() for known in its_suites})
        raise UsageError(f"There is no suite {name!r}. The suites are {', '.join(known)}.")
    return members


def load_model_by_name(name: str) -> "type[Model]":
    """The class of a zoo model: call it as `Model(test, device, batch_size=None, options=None)`."""
    module_name = f"benchsuite_models_{name}"
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, folder_of(name) / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[module_name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    model: type[Model] = sys.modules[module_name].Model
    return model
