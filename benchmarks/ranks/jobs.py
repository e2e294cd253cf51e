"""Models for `on_ranks.py`. As a script, it is their bare loop under torchrun.

DELAY=RANK:MS makes one rank sleep in one layer. STRETCH=RANK:SHARE makes every layer of one rank slower by that share,
and STRETCH=NODE:SHARE every layer on one node.
"""

import os
import sys
import time
from multiprocessing.connection import Client

import torch
import torchvision
from torch import nn


def _amount(variable):
    who, _, amount = os.environ.get(variable, "").partition(":")
    return float(amount) if who in (os.environ.get("RANK"), os.environ.get("SLURMD_NODENAME")) else 0


def _planted(model, layer):
    if delay_ms := _amount("DELAY"):
        model.get_submodule(layer).register_forward_hook(lambda *_: time.sleep(delay_ms / 1000))
    if share := _amount("STRETCH"):
        started = []
        for leaf in (module for module in model.modules() if not list(module.children())):
            leaf.register_forward_pre_hook(lambda *_: started.append(time.perf_counter()))
            leaf.register_forward_hook(lambda *_: _spin(share * (time.perf_counter() - started.pop())))
    return model


def _spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def resnet18(batch_size):
    return _planted(torchvision.models.resnet18(), "layer2.0.conv1"), torch.randn(batch_size, 3, 96, 96)


def transformer(batch_size):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)
    return _planted(model, "layers.1.linear1"), torch.randn(batch_size, 64, 256)


def small(batch_size):
    width = int(os.environ["WIDTH"])
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(4))), torch.randn(batch_size, width)


def _bare(name, parallel, batch_size, steps, port):
    """Each message from the port starts some steps, and gets their times as its answer."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    model, x = globals()[name](int(batch_size))
    if parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        blocks = torchvision.models.resnet.BasicBlock | nn.TransformerEncoderLayer
        for block in [*(module for module in model.modules() if isinstance(module, blocks)), model]:
            fully_shard(block, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    with Client(("127.0.0.1", int(port))) as connection:
        while connection.recv():
            times_ms = []
            for _ in range(int(steps)):
                started = time.perf_counter()
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                times_ms.append(1000 * (time.perf_counter() - started))
            connection.send(times_ms)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _bare(*sys.argv[1:])
