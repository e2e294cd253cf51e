"""Runs a script with the lines that `tune` printed pasted in, and with no benchsuite.

A step ends after each step of the first optimizer. Without one, it ends after backward, or else after a round of the
script's last loop. The processes that are compared take turns, so that they share the machine's noise.
"""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.pairs import interleave

WARMUP_STEPS, WARMUP_S, TURNS, TURN_S = 4, 0.7, 4, 0.45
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


@contextmanager
def _paused(script, arguments, models, hows):
    """Gives a function that runs one turn, and returns the mean step of all turns so far."""
    exports = (pair for how in hows if how.startswith("export ") for pair in how.split()[1:])
    env = os.environ | dict(pair.split("=", 1) for pair in exports)

    def wait():
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), f"{script} ended with {hows}"

    def turn():
        os.killpg(process.pid, signal.SIGCONT)
        wait()
        numbers = list(map(float, Path(file.name).read_text().split()))
        return 1000 * sum(numbers[::2]) / sum(numbers[1::2])

    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, __file__, json.dumps([hows, models, file.name]), script, *arguments]
        process = subprocess.Popen(command, cwd=script.parent, env=env, stdout=subprocess.DEVNULL, process_group=0)
        try:
            wait()
            yield turn
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def speedups(script, arguments, models, variants):
    """Each variant is a list of lines. Returns the unchanged step in ms, and how many times as fast each is."""
    with ExitStack() as stack:
        turns = {
            hows: stack.enter_context(_paused(script, arguments, models, hows))
            for hows in dict.fromkeys([(), *map(tuple, variants)])
        }
        step_ms = {hows: times[-1] for hows, times in interleave(turns, TURNS).items()}
    return step_ms[()], [step_ms[()] / step_ms[tuple(hows)] for hows in variants]


def main():
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    (hows, models, file), sys.argv = json.loads(sys.argv[1]), sys.argv[2:]
    ends, turn, first = [], [], []

    def end_step(optimizer=None, *_):
        first.append(optimizer)
        if optimizer is not first[0]:
            return
        ends.append(now := perf_counter())
        if turn:
            turn.append(now)
            if len(turn) < 3 or now < turn[0] + TURN_S:
                return
            with Path(file).open("a") as output:
                print(now - turn[0], len(turn) - 1, file=output)
        elif len(ends) <= WARMUP_STEPS or now < ends[WARMUP_STEPS - 1] + WARMUP_S:
            return
        os.killpg(0, signal.SIGSTOP)  # With its DataLoader's workers.
        turn[:] = [perf_counter()]

    source, paste = Path(sys.argv[0]).read_text(), Paste(hows, models)
    tree = paste.visit(ast.parse(source))
    if ".backward(" not in source:
        tree.body[-1].body += ast.parse("end_step()").body
    optimizers, make, backward = [], torch.optim.Optimizer.__init__, torch.Tensor.backward
    torch.optim.Optimizer.__init__ = lambda *args: optimizers.append(make(*args))
    torch.Tensor.backward = lambda *args, **kwargs: (
        backward(*args, **kwargs) if optimizers else end_step(backward(*args, **kwargs))
    )
    register_optimizer_step_post_hook(end_step)
    names = {"__name__": "__main__", "__file__": sys.argv[0], "torch": torch, "end_step": end_step}
    sys.path[:3] = [str(Path(sys.argv[0]).resolve().parent)]
    for code in (ast.parse(AUTOCAST), ast.Module(paste.at_top, []), tree):
        exec(compile(ast.fix_missing_locations(code), sys.argv[0], "exec"), names)


if __name__ == "__main__":
    main()
