"""The zoo on a CUDA device, real or null."""

import gc
import os
from itertools import count

import pytest
import torch
from layers import indexed
from zoo_models import small

import benchsuite
from benchsuite.profiler.graph_pools import watch_replays
from benchsuite.zoo import registry

pytestmark = pytest.mark.gpu
# The null GPU computes nothing, so it cannot run work that depends on computed values. tests/null_gpu/README.md has why.
NEED_VALUES = {}


@pytest.fixture(autouse=True)
def freed():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def test_every_layer_that_multiplies_has_its_kernels_time(zoo_name, request):
    for test in registry.metadata_of(zoo_name).tests:
        if "NULLGPU" in os.environ and test in NEED_VALUES.get(zoo_name, ()):
            continue
        model = small(zoo_name, test, device="cuda")
        profile = indexed(benchsuite.profile(model.module, model.invoke, 1, device=model.device))
        assert (profile["steps"], profile["lost_kernels"], profile[""]["forward_ms"] > 0) == (1, 0, True)
        assert profile["unattributed_ms"] <= 0.05 * (profile["step_ms"] - profile["device_idle_ms"])
        for layer in profile["layers"]:
            for phase in ("forward", "backward"):
                assert not layer[f"self_{phase}_flops"] or layer[f"self_{phase}_ms"] > 0, layer["path"]


@pytest.mark.parametrize("options", [{"backend": "cudagraph"}])
@pytest.mark.models(that=lambda name: name.endswith("_generate"))
def test_a_generating_model_replays_a_cuda_graph_for_each_token(zoo_name, options):
    model = small(zoo_name, "eval", device="cuda", compile=True, **options)
    for _ in range(3):
        model.invoke()
    with watch_replays(count().__next__) as replays:
        tokens, _ = model.invoke()
    assert sum(map(len, replays.values())) >= tokens.size(1) == 4
