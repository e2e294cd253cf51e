"""The zoo on a CUDA device, real or null."""

import gc
import os
from itertools import count

import pytest
import torch
from zoo_models import small

import benchsuite
from benchsuite.profiler.capture.memory.graph_pools import watch_replays
from benchsuite.zoo import registry

pytestmark = pytest.mark.gpu
# The null GPU computes nothing, so it cannot run work that depends on computed values. Its README has each reason.
NEED_VALUES = {
    **dict.fromkeys(["conformer", "emformer_rnnt", "tacotron2", "hf_Longformer"], ("eval", "train")),
    **dict.fromkeys(
        ["vision_fasterrcnn", "vision_maskrcnn", "vision_retinanet", "mobilenet_v2_qat"], ("eval", "train")
    ),
    **dict.fromkeys(["hf_detr", "hubert", "hf_vjepa2"], ("train",)),
    "hf_Qwen3_VL_4_layers": ("eval", "train"),
    "hf_Reformer": ("eval",),
}


@pytest.fixture(autouse=True)
def freed():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def runnable(name):
    left_out = NEED_VALUES.get(name, ()) if "NULLGPU" in os.environ else ()
    return [test for test in registry.metadata_of(name).tests if test not in left_out and name != "resnet50_int8"]


def test_static_int8_says_that_it_needs_a_cpu():
    with pytest.raises(NotImplementedError, match="only on a CPU"):
        small("resnet50_int8", "eval", device="cuda")


@pytest.mark.models(that=runnable)
@pytest.mark.reads_the_clock
def test_every_layer_that_multiplies_has_its_kernels_time(zoo_name):
    for test in runnable(zoo_name):
        model = small(zoo_name, test, device="cuda")
        profile = benchsuite.profile(model.module, model.invoke, 1, device=model.device).to_dict()
        assert (profile["steps"], profile["lost_kernels"], profile["layers"][0]["forward_ms"] > 0) == (1, 0, True)
        assert profile["unattributed_ms"] <= 0.05 * (profile["step_ms"] - profile["device_idle_ms"])
        for layer in profile["layers"]:
            for phase in ("forward", "backward"):
                assert not layer[f"self_{phase}_flops"] or layer[f"self_{phase}_ms"] > 0, layer["path"]


@pytest.mark.models(that=lambda name: name.endswith("_generate"))
def test_a_generating_model_replays_a_cuda_graph_for_each_token(zoo_name):
    model = small(zoo_name, "eval", device="cuda", compile=True, backend="cudagraph")
    for _ in range(3):
        model.invoke()
    with watch_replays(count().__next__) as replays:
        tokens, _ = model.invoke()
    assert sum(map(len, replays.values())) >= tokens.size(1) == 4
