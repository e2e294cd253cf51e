"""Runs a script with the lines that `tune` printed pasted in, and with no benchsuite. Prints the mean step in ms.

    pasting.py LINES.json SCRIPT.py ARGS

A step ends after each step of the first optimizer. Without one, it is a round of the script's last loop.
"""

import ast
import json
import os
import re
import sys
from pathlib import Path
from time import perf_counter

WARMUP_STEPS, WARMUP_S, MEASURED_S = 4, 1.0, 3.0
AUTOCAST = """
def in_autocast(model, *args, **kwargs):
    with torch.autocast("cpu", torch.bfloat16):
        output = model(*args, **kwargs)
    widened = lambda each: each.float() if each.dtype == torch.bfloat16 else each
    return torch.utils._pytree.tree_map_only(torch.Tensor, widened, output)
"""


class Paste(ast.NodeTransformer):
    def __init__(self, hows, models):
        self.models, self.keywords, self.has_autocast, self.at_top = models, {}, False, []
        self.after_model = {name: [] for name in models}
        for how in hows:
            if how.startswith("with torch.autocast"):
                self.has_autocast = True
            elif not how.startswith("export "):
                for statement in ast.parse(how).body:
                    self._add(statement)

    def _add(self, statement):
        text = ast.unparse(statement)
        if "(..., " in text:
            self.keywords[text.partition("(")[0].rpartition(".")[2]] = statement.value.keywords
        else:
            name = next((name for name in self.models if re.search(rf"\b{name}\.", text)), None)
            (self.after_model[name] if name else self.at_top).append(statement)

    def visit_Assign(self, node):
        self.generic_visit(node)
        is_built = isinstance(node.value, ast.Call)
        return [node, *(self.after_model.get(ast.unparse(node.targets[0]), []) if is_built else [])]

    def visit_Call(self, node):
        self.generic_visit(node)
        name = ast.unparse(node.func)
        if added := self.keywords.get(name.rpartition(".")[2]):
            node.keywords = [each for each in node.keywords if each.arg != added[0].arg] + added
        if self.has_autocast and name in self.models:
            return ast.Call(ast.Name("in_autocast", ast.Load()), [node.func, *node.args], node.keywords)
        return node


def main():
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    (hows, models), sys.argv = json.loads(sys.argv[1]), sys.argv[2:]
    ends, timed, first = [], [], []

    def end_step(optimizer=None, *_):
        first.append(optimizer)
        if optimizer is not first[0]:
            return
        ends.append(now := perf_counter())
        if len(ends) > WARMUP_STEPS and now > ends[WARMUP_STEPS - 1] + WARMUP_S:
            timed.append(now)
        if len(timed) > 4 and now > timed[0] + MEASURED_S:
            print(f"\n{1000 * (now - timed[0]) / (len(timed) - 1)}", flush=True)
            os._exit(0)

    source, paste = Path(sys.argv[0]).read_text(), Paste(hows, models)
    tree = paste.visit(ast.parse(source))
    if not re.search(r"optim|\.step\(\)", source):
        tree.body[-1].body += ast.parse("end_step()").body
    register_optimizer_step_post_hook(end_step)
    names = {"__name__": "__main__", "__file__": sys.argv[0], "torch": torch, "end_step": end_step}
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    for code in (ast.parse(AUTOCAST), ast.Module(paste.at_top, []), tree):
        exec(compile(ast.fix_missing_locations(code), sys.argv[0], "exec"), names)


if __name__ == "__main__":
    main()
