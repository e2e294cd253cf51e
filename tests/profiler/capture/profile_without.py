"""Profiles small models while torch lacks a name. Each line of input and of output is JSON.

The input has the name and the scenarios. The output has the values of each scenario, and all that was said about them.
Each line runs in a fork, which imports the profiler anew.
"""

import json
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module

import fake_clock
import torch
import torch.distributed as dist
import torch.nn.functional as F
from layers import Fn, Sleeper, eval_step, indexed, nap, torch_state, train_step
from renamed_torch import hide
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import benchsuite

X = torch.ones(4, 8)
said = []


def profiled(model, step, **passes):
    made = benchsuite.profile(model, step, 1, **passes)
    profile = made.to_dict()
    if profile["outside_ms"] is not None:
        indexed(made)  # Checks that it adds up.
    profile |= {layer["path"]: layer for layer in profile["layers"]}
    said.extend(profile["notes"])
    return profile


def column(profile, name):
    values = [layer[name] for layer in profile["layers"]]
    return None if values[0] is None else values


class SlowSgd(torch.optim.SGD):
    def step(self):
        fake_clock.spend(16)


def training():
    block = nn.Sequential(nn.Linear(8, 8), Sleeper(1, 2), nn.Tanh())
    model = Fn(lambda m, x: m.head(checkpoint(m.block, x, use_reentrant=False)), block=block, head=nn.Linear(8, 2))
    optimizer = SlowSgd(model.parameters())
    loader = DataLoader([0], collate_fn=lambda _: fake_clock.spend(8) or X)

    def step():
        optimizer.zero_grad()
        with benchsuite.region("logging"):
            fake_clock.spend(32)
        nap(model(next(iter(loader))).sum(), 4).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    profile = profiled(model, step, operators=True, stacks=True, flow=True)
    operators = profile["head"]["operators"]
    return {
        "step": profile["step_ms"],
        "params": column(profile, "params"),
        "calls": column(profile, "calls"),
        "forward": column(profile, "forward_ms"),
        "backward": column(profile, "backward_ms"),
        "loss": profile["loss_ms"],
        "optimizer": profile["optimizer_ms"],
        "data": profile["data_ms"],
        "regions": [region["self_ms"] for region in profile["regions"]] or None,
        "flops": column(profile, "forward_flops") and column(profile, "backward_flops"),
        "memory": column(profile, "saved_bytes") and column(profile, "peak_bytes"),
        "peak": profile["peak"] and profile["peak"]["bytes"] > 0,
        "backward memory": column(profile, "backward_peak_bytes"),
        "operators": operators and "aten::addmm" in [each["name"] for each in operators],
        "lines": profile["sites"] and sum(site["flops"] or 0 for site in profile["sites"]),
        "flow": profile["flow"],
    }


def forward_flops(model):
    return profiled(model, eval_step(model, X))[""]["forward_flops"]


def evaluation():
    return {"evaluation": forward_flops(nn.Linear(8, 8))}


def no_checkpoint():
    model = Sleeper(1, 2)
    return {"no_checkpoint": profiled(model, train_step(model, X.clone().requires_grad_()))[""]["backward_ms"]}


def torchscript():
    return {"torchscript": forward_flops(torch.jit._trace.trace(nn.Linear(8, 8), X))}


def exported():
    return {"exported": forward_flops(torch.export.export(nn.Linear(8, 8), (X,)).module())}


def data_parallel():
    return {"data_parallel": forward_flops(nn.DataParallel(nn.Linear(8, 8)))}


def cond():
    model = Fn(lambda m, x: torch.cond(x.sum() > 0, m.a, m.a, (x,)), a=nn.Linear(8, 8))
    return {"cond": forward_flops(model)}


def attention():
    model = Fn(lambda _, x: F.scaled_dot_product_attention(x, x, x))
    profile = profiled(model, train_step(model, torch.ones(1, 2, 4, 8, requires_grad=True)))
    return {"attention": None if profile["uncounted"] else profile[""]["backward_flops"]}


def ranks():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = Fn(lambda _, x: dist.all_reduce(x))
    return {"ranks": profiled(model, eval_step(model, X))["communication_ms"] or None}


def collective_count():
    from benchsuite.profiler.capture.torch_private.collectives import started

    return {"collective_count": started()}


def torchprof():
    from benchsuite.compat import torchprof

    with torchprof.Profile(nn.ReLU()) as profile:
        profile(X)
    return {"torchprof": str(profile).split()[-1]}


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.a(x)
        torch._dynamo.graph_break()
        return self.b(x)


def compiled():
    model = torch.compile(Broken())
    profile = profiled(model, eval_step(model, X))
    return {
        "compiled": profile[""]["forward_flops"],
        "compiled layers": profile["a"]["forward_flops"],
        "graph breaks": len(profile["graph_breaks"]) or None,
    }


def compiler_counts():
    from benchsuite.profiler.capture.torch_private.compiler import compiler_counts

    return {"compiler_counts": compiler_counts()["graphs"]}


def import_if_possible(name):
    with suppress(AttributeError):
        import_module(name)


def answer(name, scenarios):
    hide(*[name] if name else [])
    from benchsuite.profiler.capture.torch_private import table

    fake_clock.import_module = import_if_possible
    values, before = {}, torch_state()
    with fake_clock.FakeClock().installed():
        for scenario in scenarios:
            try:
                values |= globals()[scenario]()
            except table.MissingInTorch as error:
                said.append(str(error))
    assert torch_state() == before
    return {"values": values, "said": said}


if __name__ == "__main__":
    import_module("torch._inductor.compile_fx")
    import_module("torch._inductor.cpu_vec_isa").pick_vec_isa()  # It takes seconds, so the forks share it.
    for line in sys.stdin:
        if pid := os.fork():
            os.waitpid(pid, 0)
            continue
        try:
            found = answer(*json.loads(line))
        except BaseException:
            found = {"error": traceback.format_exc()}
        print(json.dumps(found), flush=True)
        os._exit(0)
