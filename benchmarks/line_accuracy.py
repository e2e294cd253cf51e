"""Target: the stacks pass, which runs Python around every operator, times operators within 10% of the operator pass."""

import torch
from helpers.pairs import conclude, interleave, ratios, verdict, with_interval

from benchsuite import Options, load_model_by_name
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.operators import trace_operators
from benchsuite.profiler.passes.stacks import trace_stacks

PAIRS = 15
CPU = torch.device("cpu")


def compare(name, test):
    model = load_model_by_name(name)(test, "cpu", 1, Options(weights="random", data="synthetic"))
    tree = Tree(model.module)
    model.invoke()
    sides = {
        "stacks": lambda: sum(site.ms for site in trace_stacks(tree, model.invoke, CPU, 1)[1]),
        "operators": lambda: sum(
            row.ms for rows in trace_operators(tree, model.invoke, CPU, 1)[0].values() for row in rows
        ),
    }
    ratio, low, high = with_interval(ratios(interleave(sides, PAIRS), "stacks", "operators"))
    print(f"{name} {test}: {ratio:.3f} ({low:.3f}–{high:.3f}): {verdict(f'{name} {test}', abs(ratio - 1) < 0.1)}")


def main():
    for name, test in [("resnet50", "eval"), ("resnet50", "train"), ("hf_MiniLM", "eval"), ("mobilenet_v2", "eval")]:
        compare(name, test)
    conclude()


if __name__ == "__main__":
    main()
