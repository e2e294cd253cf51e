"""Warnings. The text is for people, and may change. The code is for programs, and is stable. See docs/results.md."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

# The checks of the machine.
Check = Literal["assets", "governor", "gpu", "libraries", "load", "noise", "slurm", "threads", "throttling"]
# fmt: off
Code = Literal[
    Check, "shared_node", "drift", "spread", "loss_not_finite", "skipped_steps", "not_compiled", "recompiled",
    "no_cuda_graph", "batch_search", "stress", "accuracy", "model", "incomplete_profile", "not_measured",
    "not_kept", "profiled_steps", "trace", "script", "uneven_steps", "writes", "contradiction", "no_commit",
]
# fmt: on


class RunWarning(NamedTuple):
    code: Code
    text: str


def as_fields(warnings: Iterable[RunWarning]) -> dict[str, Any]:
    """The two lists that a result or a comparison stores. A warning that is repeated is stored once."""
    unique = dict.fromkeys(warnings)
    return {"warnings": [text for _, text in unique], "warning_codes": [code for code, _ in unique]}
