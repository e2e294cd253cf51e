"""Stands in for the package `torchbenchmark`, so that a model's imports work without TorchBench."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from benchsuite.errors import UsageError
from benchsuite.zoo.torchbench import base

PACKAGE = "torchbenchmark"


class _Task(str):
    """A model names its task, as in `COMPUTER_VISION.CLASSIFICATION`. Nothing here reads it."""

    __slots__ = ()

    def __getattr__(self, name: str) -> "_Task":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Task(name)


def _add(name: str, folder: Path | None = None, **attributes: Any) -> None:
    """With `folder`, it is a package whose other modules are in that folder, if it exists."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes, **({"__path__": [str(folder)]} if folder else {}))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _torchbench_folder(models_dir: Path) -> Path:
    """The models' shared code comes from the checkout around them, or from an installed TorchBench."""
    installed = None if (models_dir.parent / "util" / "model.py").is_file() else find_spec(PACKAGE)
    return Path(installed.origin).parent if installed and installed.origin else models_dir.parent


def import_model(folder: Path) -> Any:
    if PACKAGE not in sys.modules:
        root = _torchbench_folder(folder.parent)
        paths = {"REPO_PATH": root.parent, "SUBMODULE_PATH": root.parent / "submodules"}
        _add(PACKAGE, root, **paths, DATA_PATH=str(root / "data" / ".data"))
        _add(f"{PACKAGE}.tasks", __getattr__=_Task().__getattr__)
        _add(f"{PACKAGE}.util", root / "util")
        _add(f"{PACKAGE}.util.model", BenchmarkModel=base.BenchmarkModel, TEST_STAGE=base.Stage)
        _add(f"{PACKAGE}.models", folder.parent)
    folders = sys.modules[f"{PACKAGE}.models"].__path__
    if str(folder.parent) not in folders:
        folders.insert(0, str(folder.parent))
    try:
        module = import_module(f"{PACKAGE}.models.{folder.name}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(PACKAGE):
            raise UsageError(f"{folder.name} needs {error.name}. Install what its folder asks for.") from error
        raise UsageError(
            f"{folder.name} imports {error.name}, which is TorchBench's own code. Keep the folder in TorchBench's"
            " checkout, and give --models-dir torchbenchmark/models."
        ) from error
    if not isinstance(getattr(module, "Model", None), type):
        raise UsageError(f"{folder / '__init__.py'} must define a class Model, derived from BenchmarkModel.")
    return module.Model
