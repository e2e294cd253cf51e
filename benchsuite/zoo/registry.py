"""Finds models by name. Only `load_model_by_name` imports one."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from zlib import crc32

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.results.spec import COLLECTIVES, EXPORTERS, RunSpec
from benchsuite.zoo import scripts
from benchsuite.zoo.assets import PACKAGE
from benchsuite.zoo.loading import pins
from benchsuite.zoo.loading.hooks import Needs, read_hook
from benchsuite.zoo.loading.metadata import OF_COLLECTIVES, OF_TORCHBENCH_MODEL, OF_USER_MODEL, Metadata, read_metadata

if TYPE_CHECKING:
    from benchsuite.zoo.model import Model

# Inside the package in a wheel, and beside it in a checkout.
MODELS = PACKAGE / "models" if (PACKAGE / "models").is_dir() else PACKAGE.parent / "models"


class Kind(NamedTuple):
    """A benchmark that is not a model of a zoo or of a library. `workload` is a file in runner/worker/workloads."""

    has_name: Callable[[str], bool]
    workload: str
    metadata: Metadata


KINDS = (
    Kind(scripts.is_script, "script", OF_USER_MODEL),
    Kind(lambda name: user_file(name) is not None, "model", OF_USER_MODEL),
    Kind(lambda name: name == COLLECTIVES, "collectives", OF_COLLECTIVES),
)


def kind_of(name: str) -> Kind | None:
    return next((kind for kind in KINDS if kind.has_name(name)), None)


def workload_of(spec: RunSpec) -> str:
    kind = kind_of(spec.model)
    workload = kind.workload if kind else "model"
    return "export" if workload == "model" and spec.backend in EXPORTERS else workload


def _folders_in(zoo: Path) -> dict[str, Path]:
    return {path.parent.name: path.parent for path in zoo.glob("*/metadata.toml")}


def _is_for_torchbench(folder: Path) -> bool:
    """Every such model has a class Model, and imports its base class from TorchBench."""
    if (folder / "metadata.toml").exists() or not (folder / "__init__.py").is_file():
        return False
    source = (folder / "__init__.py").read_bytes()
    return all(re.search(pattern, source) for pattern in (rb"\bModel\b", rb"torchbenchmark|\.util\.(model|framework)"))


@cache
def _folders(models_dir: Path | None) -> dict[str, Path]:
    """The folder of each model. `models_dir` is a private zoo, whose models are added to the built-in ones."""
    ours = _folders_in(MODELS)
    if models_dir is None:
        return ours
    private = _folders_in(models_dir)
    # The zoo has many of TorchBench's names, so such a folder takes the place of the zoo's model.
    for_torchbench = {folder.name: folder for folder in models_dir.glob("*/") if _is_for_torchbench(folder)}
    if not (private := private | for_torchbench):
        is_model = (models_dir / "metadata.toml").exists() or _is_for_torchbench(models_dir)
        hint = " Give the folder above the model's folder." * is_model
        raise UsageError(
            f"--models-dir: {models_dir} contains no folder with a metadata.toml, and no model for TorchBench.{hint}"
        )
    for name, folder in private.items():
        if name == COLLECTIVES or (name in ours and name not in for_torchbench):
            raise UsageError(f"--models-dir: the zoo already has a {name}. Rename {folder}.")
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"--models-dir: rename {folder}. Use only letters, digits, _, - and . in its name.")
        if not (folder / "__init__.py").is_file():
            raise UsageError(f"--models-dir: {folder} needs an __init__.py that defines a class Model.")
    return ours | private


def names(models_dir: Path | None = None) -> list[str]:
    return sorted(_folders(models_dir), key=str.lower)


def folder_of(name: str, models_dir: Path | None = None) -> Path:
    if name not in _folders(models_dir):
        hint = did_you_mean(name, names(models_dir)) or " `benchsuite run --list` shows the zoo."
        if ":" in name:
            hint = " Other models are named timm:NAME, torchvision:NAME, hf:REPO or FILE.py:FUNCTION."
        raise UsageError(f"There is no model {name!r}.{hint}")
    return _folders(models_dir)[name]


def user_file(name: str) -> Path | None:
    """The file of a script, or in a name of the form FILE.py:FUNCTION."""
    if scripts.is_script(name):
        return scripts.file_of(name)
    file = name.rpartition(":")[0]
    return Path(file).expanduser().absolute() if file.endswith(".py") else None


def own_file(name: str, models_dir: Path | None) -> Path | None:
    """The user's file that defines a model, for a private zoo or for FILE.py:FUNCTION."""
    private = _folders(models_dir).get(name) != _folders(None).get(name)
    return folder_of(name, models_dir) / "__init__.py" if private else user_file(name)


def file_of(name: str, own: str | None) -> Path | None:
    """The file that defines a model, given its `own_file`. None for a library's model."""
    if own:
        return Path(own)
    return _folders(None)[name] / "__init__.py" if name in _folders(None) else None


@cache
def metadata_of(name: str, models_dir: Path | None = None) -> Metadata:
    if kind := kind_of(name):
        return kind.metadata
    if pins.is_library_name(name):
        return pins.metadata_of(name)
    return OF_TORCHBENCH_MODEL if _is_for_torchbench(folder := folder_of(name, models_dir)) else read_metadata(folder)


def needs_of(name: str, models_dir: Path | None = None) -> Needs:
    if kind_of(name):
        return Needs()
    if pins.is_library_name(name):
        return pins.needs_of(name)
    return Needs() if _is_for_torchbench(folder := folder_of(name, models_dir)) else read_hook(folder)


def installed_by_default(models_dir: Path | None = None) -> list[str]:
    return [name for name in names(models_dir) if "large" not in metadata_of(name, models_dir).suites]


def suite(name: str, models_dir: Path | None = None) -> list[str]:
    """The models of a suite. Each domain is also a suite."""
    about = {}
    for model in names(models_dir):
        with suppress(UsageError, OSError):
            about[model] = metadata_of(model, models_dir)
    suites = {model: [*map(str.casefold, [metadata.domain, *metadata.suites])] for model, metadata in about.items()}
    members = [model for model, its_suites in suites.items() if name.casefold() in its_suites]
    if not members:
        known = sorted({known for its_suites in suites.values() for known in its_suites})
        raise UsageError(f"There is no suite {name!r}. The suites are {', '.join(known)}.")
    # A model whose metadata is broken may be a member. It is kept, so that its error is shown.
    return [model for model in names(models_dir) if model in members or model not in about]


def load_model_by_name(name: str, models_dir: Path | str | None = None) -> "type[Model]":
    """The class of a model: call it as `Model(test, device, batch_size=None, options=None)`.

    `name` is a model in the zoo or in `models_dir`, or timm:NAME, torchvision:NAME or hf:REPO.
    """
    if pins.is_library_name(name):
        return library_model(name)
    return model_in(folder_of(name, Path(models_dir).expanduser().absolute() if models_dir else None))


def library_model(name: str, **options: Path) -> "type[Model]":
    """`options` are for that library's `model_class`."""
    library, its_name = pins.split(name)
    model: type[Model] = import_module(f"benchsuite.zoo.named.{library}").model_class(its_name, **options)
    model._declare(name, pins.metadata_of(name), pins.needs_of(name))
    return model


def model_in(folder: Path) -> "type[Model]":
    if _is_for_torchbench(folder):
        model: type[Model] = import_module("benchsuite.zoo.torchbench.adapter").model_class(folder)
        return model
    name = folder.name
    module_name = f"benchsuite_models_{name}"
    if folder.parent != MODELS:
        module_name = f"benchsuite_models_{crc32(bytes(folder))}"
        if str(folder.parent) not in sys.path:  # For code that its models share. Added last, to shadow nothing.
            sys.path.append(str(folder.parent))
    if module_name not in sys.modules:
        spec = spec_from_file_location(module_name, folder / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[module_name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    defined: type[Model] | None = getattr(sys.modules[module_name], "Model", None)
    if defined is None or getattr(defined, "name", None) != name:
        raise UsageError(f"{folder / '__init__.py'} must define a class Model, derived from a benchsuite model.")
    return defined
