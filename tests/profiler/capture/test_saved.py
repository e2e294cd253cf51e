"""Weights never count as saved for backward, however they reach their layer."""

import pytest
import torch
import torch.distributed as dist
from layers import Fn, profiled, train_step
from torch import nn


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def saved_bytes(model):
    profile = profiled(model, train_step(model, torch.randn(4, 64)))
    assert profile["notes"] == []
    return [layer["saved_bytes"] for layer in profile["layers"]]


def two_layers():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


@pytest.mark.slow
@pytest.mark.parametrize("each_layer", [False, True])
@pytest.mark.parametrize(("dtype", "expected"), [(None, 1024), (torch.bfloat16, 512)])
def test_a_weight_that_fsdp_gathers(mesh, each_layer, dtype, expected):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = two_layers()
    for module in [*model, model] if each_layer else [model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    assert saved_bytes(model) == [2 * expected, expected, expected]


@pytest.mark.slow
def test_tensor_parallel_layers(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = parallelize_module(two_layers(), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    assert saved_bytes(model) == [2048, 1024, 1024]


def test_a_weight_or_buffer_that_is_replaced_in_each_step():
    def forward(m, x):
        m.weight, m.mask = nn.Parameter(torch.ones(64, 64)), nn.Buffer(torch.ones(4, 64))
        return m.first(x) @ m.weight.T * m.mask

    assert saved_bytes(Fn(forward, first=nn.Linear(64, 64))) == [2048, 1024]
