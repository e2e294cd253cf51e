"""The metadata and weights of a library's model. `install` looks up the weights once and pins them in a file."""

import json
import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.results.atomic import write_atomically
from benchsuite.zoo.assets import Asset, File, home
from benchsuite.zoo.datasets import IMAGENETTE, LIBRISPEECH, WIKITEXT_2
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.loading.metadata import Metadata, of_unknown_model

_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
# For each prefix: the pattern of the name after it, and an example.
_FORMS = {
    "timm": (_WORD, "convnext_atto"),
    "torchvision": (_WORD, "regnet_y_400mf"),
    "hf": (f"({_WORD}/)?{_WORD}", "openai-community/gpt2"),
}
_DATASETS = {dataset.medium: dataset for dataset in (IMAGENETTE, LIBRISPEECH, WIKITEXT_2)}


def is_library_name(name: str) -> bool:
    prefix, colon, _ = name.partition(":")
    return bool(colon) and prefix in _FORMS


def local_config(name: str) -> Path | None:
    """The config of hf:PATH, where PATH is that file or its folder."""
    prefix, _, typed = name.partition(":")
    path = os.path.expanduser(typed)  # noqa: PTH111 - Unlike pathlib, os.path raises no error for any text.
    places = (f"{path}/config.json", path) if prefix == "hf" and typed else ()
    return next((Path(file).absolute() for file in places if file.endswith(".json") and os.path.isfile(file)), None)  # noqa: PTH113


def split(name: str, *, may_be_local: bool = True) -> tuple[str, str]:
    """Splits PREFIX:NAME. It refuses a URL or a second prefix as NAME, because the library would download it."""
    prefix, _, model = name.partition(":")
    pattern, example = _FORMS[prefix]
    if re.fullmatch(pattern, model) or (may_be_local and local_config(name)):
        return prefix, model
    if local_config(name):
        raise UsageError(f"Only `benchsuite memory` takes a local config. To run {model}, write FILE.py:FUNCTION.")
    if prefix == "hf" and model.startswith(("./", "../", "/", "~")):
        raise UsageError(f"{name!r} is not a valid model name, and there is no config.json in {model}.")
    raise UsageError(f"{name!r} is not a valid model name. Write one like {prefix}:{example}.")


def metadata_of(name: str) -> Metadata:
    prefix, model = split(name)
    about = of_unknown_model(model, "transformers") if prefix == "hf" else of_unknown_model(model, prefix, 2, 32)
    return replace(about, workload_version=1)


def path_of(name: str) -> Path:
    return home() / "pins" / f"{quote(name, safe='')}.json"


def needs_from(pin: dict[str, Any]) -> Needs:
    weights = pin["weights"]
    asset = weights and Asset(name=weights["name"], files=tuple(File(**file) for file in weights["files"]))
    return Needs(asset, _DATASETS.get(pin["medium"]))


def needs_of(name: str) -> Needs:
    path = path_of(name)
    if not os.path.exists(path):  # noqa: PTH110 - The name of a local config can be too long for a file.
        return Needs(dataset=None if split(name)[0] == "hf" else IMAGENETTE)
    try:
        return needs_from(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise BenchsuiteError(f"{path} is damaged. Delete it, and run `benchsuite install {name}`.") from None


def require_config(name: str) -> Path:
    """Even random weights need a repository's config.json."""
    split(name, may_be_local=False)
    weights = needs_of(name).weights
    if weights is None or not (weights.folder / "config.json").is_file():
        raise BenchsuiteError(f"{name} is not installed. Run `benchsuite install {name}` first.")
    return weights.folder / "config.json"


def pin_of(needs: Needs) -> dict[str, Any]:
    weights = needs.weights and {"name": needs.weights.name, "files": list(map(asdict, needs.weights.files))}
    return {"weights": weights, "medium": needs.dataset and needs.dataset.medium}


def write(name: str, needs: Needs) -> None:
    path_of(name).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path_of(name), json.dumps(pin_of(needs), indent=1).encode())
