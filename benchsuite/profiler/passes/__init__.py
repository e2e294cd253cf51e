"""The passes of `benchsuite.profile`. Each runs steps of its own, so that no pass disturbs what another measures.

This file imports no torch, because the command line makes flags from it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pass:
    """A pass is the module `name` in this package, which defines `run(context: Context) -> None`.

    `gives` names the values that are missing if the pass fails. An `optional` pass runs only if `benchsuite.profile`
    gets its name as a keyword. If `help` is set, `benchsuite run` has a flag of that name.
    """

    name: str
    gives: str
    optional: bool = False
    help: str | None = None
    # True if all its values come from one step.
    one_step: bool = False


# In the order in which they run. Counting comes first: it runs compiled code eagerly, and so finds the layers that the
# other passes cannot see.
PASSES = (
    Pass("counting", "FLOPs or shapes", one_step=True),
    Pass("memory", "memory by layer", one_step=True),
    Pass("timing", "times by layer"),
    Pass("roofline", "bottlenecks"),
    Pass("stacks", "Python lines", optional=True, help="also record the Python line that called each operator"),
    Pass("flow", "data flow", optional=True, help="also record the data flow between layers"),
    Pass("call_graph", "call graph", optional=True),
    Pass("operators", "operators", optional=True),
)
