"""The zoo on a CUDA device, real or null."""

import gc
from itertools import count

import pytest
import torch
from zoo_models import SHORT, fault_on_cuda, small

from benchsuite.profiler.capture.graph_pools import watch_replays
from benchsuite.results import store
from benchsuite.zoo import registry

pytestmark = pytest.mark.gpu
OF_EACH_LIBRARY = [
    "hf_MiniLM",
    "resnet18",
    "stable_diffusion_vae",
    "timm_efficientnet",
    "conv_tasnet",
    "word_lstm",
    "dcgan",
    "resnet50_int8",
]


@pytest.fixture(autouse=True)
def freed():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def test_a_sweep_with_a_model_of_each_library(shell, request):
    """With --whole-zoo, of every model. A library whose import starts CUDA must come before others."""
    models = registry.names() if request.config.getoption("whole_zoo") else OF_EACH_LIBRARY
    assert {registry.metadata_of(name).library for name in registry.names()} == {
        registry.metadata_of(name).library for name in models
    }
    sweep = shell.start("run", *models, "-d", "cuda", "-t", "eval,train", *SHORT)
    assert "Traceback" not in "".join(sweep.communicate())
    results = [result for path in shell.folder.glob("results/*/*.json") for result in store.read(path)]
    assert len(results) == 2 * len(models)
    assert {result.spec.label: fault for result in results if (fault := fault_on_cuda(result))} == {}


@pytest.mark.models(that=lambda name: name.endswith("_generate"))
def test_a_generating_model_replays_a_cuda_graph_for_each_token(zoo_name):
    model = small(zoo_name, "eval", device="cuda", compile=True, backend="cudagraph")
    for _ in range(3):
        model.invoke()
    with watch_replays(count().__next__) as replays:
        tokens, _ = model.invoke()
    assert sum(map(len, replays.values())) >= tokens.size(1) == 4
