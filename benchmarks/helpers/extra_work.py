"""Three models whose step takes 20 to 30 ms on two cores, and extra work to add to one of their layers or to all.

regressions.py copies this file to NAME.py and writes NAME.plant next to it. For each model, that file names a layer and
a number of matrix rows. NAME.spread has, for each model, the factor by which all its layers get slower.
"""

import json
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch import nn

TESTS = {"resnet": "eval", "mobilenet": "eval", "transformer": "train"}
WIDTH = 256
EXTRA_WORK_FILE = Path(__file__).with_suffix(".plant")
SPREAD_FILES = [Path(__file__).with_suffix(suffix) for suffix in (".spread", ".uncommitted")]


def add_work(layer, rows):
    """Makes the layer also multiply two matrices. Returns a list that collects the seconds of each product."""
    left, right, product = torch.randn(rows, WIDTH), torch.randn(WIDTH, WIDTH), torch.empty(rows, WIDTH)
    forward, seconds = layer.forward, []

    def slower(*args, **kwargs):
        started = perf_counter()
        torch.mm(left, right, out=product)
        seconds.append(perf_counter() - started)
        return forward(*args, **kwargs)

    layer.forward = slower
    return seconds


def spread_work(module, factor):
    """Each layer spins for `factor` times its own time. Its FLOPs, operators and share of the step stay as they are.

    Returns a list whose only item sums the layers' own seconds.
    """
    total_s = [0.0]

    def slowed(forward):
        def slower(*args, **kwargs):
            started = perf_counter()
            output = forward(*args, **kwargs)
            own_s = perf_counter() - started
            total_s[0] += own_s
            while perf_counter() - started < (1 + factor) * own_s:
                pass
            return output

        return slower

    for layer in module.modules():
        if isinstance(layer, nn.MultiheadAttention) or not list(layer.children()):
            layer.forward = slowed(layer.forward)
    return total_s


def forward_share(name):
    """The share of a step that `spread_work` can make slower."""
    from benchsuite.runner.worker import heap
    from benchsuite.zoo.user import load_user_model

    heap.hold()
    model = load_user_model(Path(__file__), name)(TESTS[name], "cpu")
    total_s, shares = spread_work(model.module, 0), []
    for _ in range(100):
        total_s[0], started = 0.0, perf_counter()
        model.invoke()
        shares.append(total_s[0] / (perf_counter() - started))
    return median(shares)


def with_extra_work(name, module, inputs):
    for file in [file for file in SPREAD_FILES if file.exists()][-1:]:
        spread_work(module, json.loads(file.read_text())[name])
    if EXTRA_WORK_FILE.exists():
        path, rows = json.loads(EXTRA_WORK_FILE.read_text())[name]
        add_work(module.get_submodule(path), rows)
    return module, inputs


def resnet(batch_size):
    from torchvision.models import resnet18

    return with_extra_work("resnet", resnet18(), torch.randn(batch_size, 3, 144, 144))


def mobilenet(batch_size):
    from torchvision.models import mobilenet_v3_large

    return with_extra_work("mobilenet", mobilenet_v3_large(), torch.randn(batch_size, 3, 224, 224))


def transformer(batch_size):
    blocks = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(3))
    return with_extra_work("transformer", nn.Sequential(*blocks), torch.randn(batch_size, 112, 128))


def calibrate(name, shares):
    """Finds the leaf layers that run once per step, and the number of rows that costs each share of the step."""
    from benchsuite.runner.worker import heap
    from benchsuite.zoo.user import load_user_model

    heap.hold()
    model = load_user_model(Path(__file__), name)(TESTS[name], "cpu")
    calls = []
    leaves = {path: layer for path, layer in model.module.named_modules() if not list(layer.children())}
    hooks = [layer.register_forward_hook(lambda called, *_: calls.append(called)) for layer in leaves.values()]
    model.invoke()
    for hook in hooks:
        hook.remove()
    once = [path for path, layer in leaves.items() if calls.count(layer) == 1]

    def measured_share(rows):
        found = []
        for path in once[:: len(once) // 8]:
            extra = add_work(leaves[path], rows)
            for _ in range(12):
                started = perf_counter()
                model.invoke()
                found.append(extra[-1] / (perf_counter() - started - extra[-1]))
            del leaves[path].forward
        return median(found)

    sizes = {}
    for share in shares:
        rows = int(10_000 * share)
        for _ in range(3):
            rows = round(rows * share / measured_share(rows))
        sizes[str(share)] = rows
    return {"layers": once, "rows": sizes}
