"""This process may hold other tests' tensors, so the tests look only at parts with a layer."""

import numpy as np
import torch
from layers import Fn, eval_step, profiled
from torch import nn

import benchsuite

ROWS, WIDTH, HIDDEN = 4096, 64, 512
WIDE_BYTES = 4 * ROWS * HIDDEN


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN, bias=False), nn.Sigmoid(), nn.Linear(HIDDEN, 1, bias=False))


def parts(profile):
    found = profile["peak"]["parts"]
    assert sum(part["bytes"] for part in found) == profile["peak"]["bytes"]
    return {(part["kind"], part["layer"]): part["bytes"] for part in found if part["layer"] is not None}


def test_a_training_step_has_each_kind_at_its_layer():
    model, x = mlp(), torch.ones(ROWS, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    profile = profiled(model, step, steps=2)
    first, last = 4 * WIDTH * HIDDEN, 4 * HIDDEN
    assert (profile["peak"]["stage"], profile["peak"]["layer"]) == ("backward", "1")
    assert parts(profile) == {
        ("parameters", "0"): first,
        ("parameters", "2"): last,
        ("optimizer", "0"): first,
        ("optimizer", "2"): last,
        ("gradients", "2"): last,
        ("activations", "1"): WIDE_BYTES,
        ("temporary", "2"): WIDE_BYTES,
        ("temporary", "1"): WIDE_BYTES,
    }


def test_a_layer_s_own_scratch_space_is_temporary_and_comes_first():
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), Fn(lambda _, x: x + torch.ones(2**22).sum()), nn.ReLU()).eval()
    profile = profiled(model, eval_step(model, torch.ones(ROWS, WIDTH)))
    found = parts(profile)
    assert next(iter(found)) == ("temporary", "1") and 0 <= found["temporary", "1"] - 2**24 < 1024
    assert found["activations", "0"] == 4 * ROWS * WIDTH
    assert found["buffers", "0"] == 2 * 4 * WIDTH + 8


def test_the_curve_s_kinds_reach_the_peak():
    model = mlp()
    profile = benchsuite.profile(model, eval_step(model, torch.ones(ROWS, WIDTH)), steps=1)
    curves, peak = profile.to_dict()["memory_curve"]["bytes_by_kind"].values(), profile.to_dict()["peak"]
    assert max(map(sum, zip(*curves, strict=True))) == peak["bytes"]
    assert "Alive at the peak" in profile.table()


def test_a_tensor_from_numpy_counts_and_a_mapped_file_does_not(tmp_path):
    model = mlp()
    step = eval_step(model, torch.ones(1, WIDTH))
    before = profiled(model, step)["peak"]["bytes"]
    own = torch.from_numpy(np.ones(2**24, np.uint8))
    mapped = torch.from_numpy(np.memmap(tmp_path / "file", np.uint8, "w+", shape=2**26))
    assert own.nbytes / 2 < profiled(model, step)["peak"]["bytes"] - before < mapped.nbytes / 2
