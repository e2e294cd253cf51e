"""Loads a checkpoint into a small module, through the same path as `--weights`."""

import torch
from torch import nn

from benchsuite import Options
from benchsuite.zoo.loading.metadata import OF_USER_MODEL
from benchsuite.zoo.model import Model


class Net(nn.Module):
    """All its tensors are random, so two of them never have the same values."""

    def __init__(self, width=4):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, width))
        self.head = nn.Linear(width, 2)
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        for tensor in self.state_dict().values():
            tensor.copy_(10 * torch.rand(tensor.shape))

    def forward(self, batch):
        return self.head(self.encoder(batch))


def load(weights, make=Net, base=Model, **members):
    members = {"name": "net", "metadata": OF_USER_MODEL, "make_batch": lambda _: ((), None)} | members
    if make:
        members["build"] = lambda _: make()
    return type("Model", (base,), members)("eval", "cpu", 1, Options(weights=str(weights), data="synthetic"))


def saved(folder, content, name="last.ckpt", **settings):
    torch.save(content, folder / name, **settings)
    return folder / name


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def assert_has(model, state):
    torch.testing.assert_close(dict(model.module.state_dict()), dict(state), rtol=0, atol=0, check_dtype=False)
