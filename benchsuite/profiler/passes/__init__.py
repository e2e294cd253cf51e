"""The passes of `benchsuite.profile`. Each runs steps of its own, so that no pass disturbs what another measures.

This file imports no torch, because the command line makes flags from it.
"""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Pass:
    """A pass is the module `name` in this package, which defines `run(context: Context) -> None`.

    `gives` names the values that are missing if the pass fails. An `optional` pass runs only if `benchsuite.profile`
    gets its name as a keyword. If `help` is set, `benchsuite run` has a flag of that name.
    """

    name: str
    gives: str
    # It runs `fixed_steps + rounds * steps` steps for a profile of `steps` steps.
    fixed_steps: int = 0
    rounds: int = 0
    optional: bool = False
    help: str | None = None
    # True if all its values come from one step. It runs again if a script's step was not the usual one.
    one_step: bool = False
    # True if it needs torch's profiler.
    traces: bool = False


# In the order in which they run. Counting comes first: it runs compiled code eagerly, and so finds the layers that the
# other passes cannot see.
PASSES = (
    Pass("counting", "FLOPs or shapes", fixed_steps=1, one_step=True),
    Pass("memory", "memory by layer", fixed_steps=2, one_step=True, traces=True),
    Pass("timing", "times by layer", rounds=2),
    Pass("roofline", "bottlenecks"),
    Pass(
        "stacks",
        "Python lines",
        fixed_steps=1,
        rounds=1,
        optional=True,
        traces=True,
        help="also record the Python line that called each operator",
    ),
    Pass("flow", "data flow", fixed_steps=1, optional=True, help="also record the data flow between layers"),
    Pass("call_graph", "call graph", fixed_steps=1, optional=True),
    Pass("operators", "operators", rounds=1, optional=True, traces=True),
)


def chosen_passes(optional: Container[str]) -> list[Pass]:
    """The passes that always run, and the optional ones with these names."""
    return [each for each in PASSES if not each.optional or each.name in optional]


def steps_needed(steps: int, optional: Container[str] = (), *, retries: int = 0) -> int:
    """How many steps the passes run for a profile of `steps` steps, without the warm-up.

    `retries` is how often each `one_step` pass is expected to run again.
    """
    total = 0
    for each in chosen_passes(optional):
        tries = 1 + retries if each.one_step else 1
        total += tries * (each.fixed_steps + each.rounds * steps)
    return total
