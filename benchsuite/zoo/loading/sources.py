"""Chooses a run's weights and data. By default it uses the best that is installed. It never downloads."""

from dataclasses import dataclass
from pathlib import Path

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.zoo.loading.files import find, split_place
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.loading.pins import is_library_name


@dataclass(frozen=True)
class Source:
    """`path` is None for random weights and synthetic data."""

    kind: str
    name: str | None = None
    path: Path | None = None

    @property
    def choice(self) -> str:
        """The value of `--weights` or `--data` that selects exactly this source."""
        return str(self.path) if self.kind == "custom" else self.kind


def _not_installed(what: str, model: str) -> BenchsuiteError:
    return BenchsuiteError(f"{model} needs {what}. Run `benchsuite install {model}` first.")


def choose_weights(choice: str, model: str, needs: Needs) -> Source:
    if choice not in ("auto", "pretrained", "random"):
        path = Path(choice).expanduser().absolute()
        if not split_place(path)[0].exists():
            raise UsageError(f"--weights: there is no file {path}. It takes auto, pretrained, random or a path.")
        return Source("custom", str(path), path)
    if choice != "random" and needs.weights and needs.weights.is_installed():
        return Source("pretrained", needs.weights.name, needs.weights.path)
    if choice == "pretrained":
        if needs.weights is None and not is_library_name(model):
            raise UsageError(f"--weights: {model} has no pretrained weights. Use auto, random or a path.")
        raise _not_installed("its pretrained weights", model)
    return Source("random")


def choose_data(choice: str, model: str, needs: Needs) -> Source:
    dataset = needs.dataset
    readable = needs.tokenizer is None or needs.tokenizer.is_file()
    if choice == "synthetic" or (choice == "auto" and not (dataset and dataset.is_installed() and readable)):
        return Source("synthetic")
    if dataset is None or dataset.medium is None:
        raise UsageError(f"--data: {model} makes its own inputs, and cannot read {choice}.")
    if choice in ("auto", "standard"):
        if not dataset.is_installed():
            raise _not_installed(f"its dataset, {dataset.name}", model)
        source = Source("standard", dataset.name, dataset.path)
    else:
        path = Path(choice).expanduser().absolute()
        find(path, dataset.medium)
        source = Source("custom", str(path), path)
    if not readable:
        raise _not_installed("its tokenizer to read text", model)
    return source
