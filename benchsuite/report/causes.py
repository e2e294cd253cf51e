"""Tells which failures have one cause, so that it is told once."""

import re

from benchsuite.results.result import Result


def cause_of(result: Result) -> str:
    """A run's status and error, without the path of its log."""
    return f"{result.status}: {re.sub(r' [(]log: .*[)]$', '', result.error or '')}"


def cause_key(result: Result) -> str:
    """Sizes, addresses, job ids and the model's own name differ between runs that have the same cause."""
    return re.sub(rf"(?<!\w){re.escape(result.spec.name)}(?!\w)|0x[0-9a-f]+|[0-9][0-9,.]*", "", cause_of(result))
