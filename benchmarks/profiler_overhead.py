"""The profiler's cost as a multiple of the plain step, compared with torch.profiler with `with_stack`.

Each measurement includes attaching the profiler, a block of steps, and all analysis. A block is the default five steps
for the two small models. The large models use fewer steps, which makes the fixed cost count more.
"""

import argparse
import gc
import warnings
from statistics import median

import torch
import torchvision
from helpers.pairs import conclude, interleave, ratios, verdict, with_interval
from torch import nn
from torch.profiler import ProfilerActivity

import benchsuite
from benchsuite.profiler.capture.devices import wall_ms
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.operators import trace_operators

OPERATOR_TARGET = 0.2
# The traced passes differ from each other by far more than the noise, so they take part in fewer rounds.
TRACED_SHARE = 0.1


def tiny_layers(count=200):
    return nn.Sequential(*(nn.ReLU() if index % 2 else nn.Linear(8, 8) for index in range(count))), torch.randn(4, 8)


def bert():
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig()), torch.randint(30_000, (1, 128))


# How to build it, steps in a block for eval and train, and the time pass's target.
MODELS = {
    "resnet50": (lambda: (torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)), (2, 1), 1.03),
    "bert": (bert, (1, 1), 1.03),
    "mobilenet_v3_small": (
        lambda: (torchvision.models.mobilenet_v3_small(), torch.randn(2, 3, 224, 224)),
        (5, 5),
        1.10,
    ),
    "tiny": (tiny_layers, (5, 5), 2.2),
}


def make_step(model, x, test):
    """Train is forward and backward alone: an optimizer would only dilute the profiler's cost."""
    model.train(test == "train")
    parameters = list(model.parameters())

    def train():
        for parameter in parameters:
            parameter.grad = None
        output = model(x)
        (output if isinstance(output, torch.Tensor) else output[0]).sum().backward()

    return train if test == "train" else torch.no_grad()(lambda: model(x))


def plain(step, steps):
    for _ in range(steps):
        step()


def time_pass(model, step, steps):
    with benchsuite.Profiler(model) as profiler:
        for _ in range(steps):
            step()
            profiler.step()
    return profiler.profile


def torch_profiler(step, steps, device):
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with torch.profiler.profile(activities=activities, with_stack=True) as profiler:
        plain(step, steps)
    return profiler.events()


def compare(name, test, rounds, device):
    build, block, target = MODELS[name]
    model, x = (part.to(device) for part in build())
    step, steps = make_step(model, x, test), block[test == "train"]
    plain(step, 5)

    def side(work):
        def measure():
            gc.collect()  # So that no side pays for another's garbage.
            return wall_ms(work, device)

        return measure

    sides = {"plain": side(lambda: plain(step, steps)), "time": side(lambda: time_pass(model, step, steps))}
    gc.freeze()
    light = interleave(sides, rounds)
    del sides["time"]
    sides["operators"] = side(lambda: trace_operators(Tree(model), step, device, steps))
    sides["torch"] = side(lambda: torch_profiler(step, steps, device))
    traced = interleave(sides, max(int(rounds * TRACED_SHARE), 3))
    gc.unfreeze()

    ratio, low, high = with_interval(ratios(light, "time", "plain"))
    operators, reference = (median(ratios(traced, name, "plain")) for name in ("operators", "torch"))
    share = (operators - 1) / (reference - 1)
    met = verdict(f"{name} {test} time", ratio <= target), verdict(f"{name} {test} operators", share <= OPERATOR_TARGET)
    print(
        f"| {name} | {test} | {median(light['plain']) / steps:.1f} | {steps} | {ratio:.3f} ({low:.3f}–{high:.3f}) "
        f"| {target} {met[0]} | {operators:.2f} | {reference:.2f} | {share:.2f} {met[1]} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("-d", "--device", type=torch.device, default="cpu")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Test | Step, ms | Block | Time pass (95%) | Target | Operator pass | torch.profiler | Share |")
    for name in given.models:
        for test in ("eval", "train"):
            compare(name, test, given.pairs, given.device)
    conclude()


if __name__ == "__main__":
    main()
