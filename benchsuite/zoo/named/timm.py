"""timm:NAME, with or without the tag of its weights."""

import timm

from benchsuite.errors import UsageError, did_you_mean
from benchsuite.zoo.datasets import IMAGENETTE
from benchsuite.zoo.loading.hooks import Needs
from benchsuite.zoo.model import Model
from benchsuite.zoo.timm import Classifier


def model_class(name: str) -> type[Model]:
    known = [*timm.list_models(), *timm.list_models(include_tags=True)]
    if name not in known:
        raise UsageError(f"timm has no model {name!r}.{did_you_mean(name, known)}")
    return type("Model", (Classifier,), {"architecture": name})


def look_up(name: str) -> Needs:
    from benchsuite.zoo.named.hub import Repository  # A worker may not have huggingface_hub.

    model_class(name)
    settings = timm.models.get_pretrained_cfg(name)
    repo = settings and settings.hf_hub_id
    # A custom file name means a checkpoint from another library, which timm converts while loading.
    usable = repo and settings and not settings.hf_hub_filename
    return Needs(Repository(repo).weights() if repo and usable else None, IMAGENETTE)
