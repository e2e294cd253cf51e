"""`benchsuite ab`."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import exp
from typing import TYPE_CHECKING

from benchsuite.cli.flags.ab_sides import BUDGET_S, read_flags, sides_of
from benchsuite.cli.flags.files import destination, with_site
from benchsuite.cli.output.comparisons import export, status_of, threshold_of, warn
from benchsuite.results.warnings import as_fields

if TYPE_CHECKING:
    from benchsuite.results.comparison import Pair
    from benchsuite.runner.launch.interleaving import Interleaver


def main(arguments: Sequence[str]) -> int:
    started = time.monotonic()
    flags = read_flags(arguments)
    json_file, threshold = destination(flags.get("json")), threshold_of(with_site(flags))
    a, b = sides_of(flags)

    from benchsuite.analysis.compare.paired import conclude
    from benchsuite.report.text.comparison import ab_text
    from benchsuite.runner.launch.interleaving import interleaved

    try:
        with interleaved(a, b, warn) as interleaver:
            ends_by = started + interleaver.waited_s + flags.get("total_s", BUDGET_S)
            pairs = _pairs(interleaver, flags.get("processes"), threshold, ends_by)
        for side in (a, b):
            side.log.unlink(missing_ok=True)
    finally:
        with suppress(OSError):
            a.log.parent.rmdir()
    comparison = conclude(a.result, b.result, pairs, threshold, sequential="processes" not in flags)
    warnings = as_fields([*a.warnings, *b.warnings, *interleaver.warnings])
    label_a, label_b = (f"{side.spec.label}  {flags.get(side.name.lower(), '')}".rstrip() for side in (a, b))
    comparison = replace(comparison, **warnings, sides=(label_a, label_b))
    print(ab_text(comparison, threshold))
    export(json_file, [comparison])
    return status_of([comparison])


def _pairs(interleaver: "Interleaver", count: int | None, threshold: float, ends_by: float) -> "list[Pair]":
    """Measure `count` pairs. Without a count, stop when the verdict is clear or the next would end after `ends_by`."""
    from benchsuite.analysis.compare.paired import LEAST_PAIRS, MOST_PAIRS, is_clear, log_ratio

    pairs: list[Pair] = []
    while len(pairs) < (count or MOST_PAIRS):
        began = time.monotonic()
        pairs.append(interleaver.pair())
        now = time.monotonic()
        print(f"Pair {len(pairs)}: B/A = {exp(log_ratio(pairs[-1])):.3f}", file=sys.stderr)
        if not count and (is_clear(pairs, threshold) or (len(pairs) >= LEAST_PAIRS and 2 * now - began > ends_by)):
            break
    return pairs
