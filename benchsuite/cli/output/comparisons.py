"""Functions shared by the commands that compare results."""

import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchsuite.cli.flags.paths import destination
from benchsuite.results.atomic import write_output
from benchsuite.results.comparison import FAIL_ON, THRESHOLD, Comparison, Regression
from benchsuite.results.units import printable

if TYPE_CHECKING:
    from benchsuite.report.text.suite import Suite

REGRESSION = 3
MAX_SUMMARY_BYTES = 2**20 - 2**10
_CUT = b"\n\nThe rest is too long for this summary.\n"


def threshold_of(settings: Mapping[str, Any]) -> float:
    return float(settings.get("threshold", THRESHOLD))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def skipped(cause: str) -> None:
    warn(f"Skipped: {cause}")


def export(path: Path | None, comparisons: Sequence[Comparison]) -> None:
    from benchsuite.results import store

    if path:
        store.export(path, comparisons)


def status_of(comparisons: Sequence[Comparison], fail_on: Collection[Regression]) -> int:
    return REGRESSION if any(comparison.regressions(fail_on) for comparison in comparisons) else 0


def add_to_step_summary(markdown: str) -> None:
    """GitHub Actions shows this file on the page of the workflow's run, and drops it if it is too large."""
    if not (name := os.environ.get("GITHUB_STEP_SUMMARY")):
        return
    try:
        with Path(name).open("ab") as file:
            content, room = markdown.encode(errors="backslashreplace"), MAX_SUMMARY_BYTES - file.tell()
            file.write(content if len(content) <= room else content[: max(room, 0)].rpartition(b"\n")[0] + _CUT)
    except OSError as error:
        warn(f"GitHub's step summary {name} cannot be written: {error.strerror}")


class Outputs:
    """The files that `compare` and `ab` write. Their paths are checked before any work is done."""

    def __init__(self, flags: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        """`settings` also has the site's defaults."""
        self.threshold, self._fail_on = threshold_of(settings), settings.get("fail_on", FAIL_ON)
        self._json, self._markdown, self._junit = (
            destination(flags.get(name), f"--{name}") for name in ("json", "markdown", "junit")
        )

    def write(self, comparisons: Sequence[Comparison], suite: "Suite | None") -> int:
        """Returns the exit status."""
        from benchsuite.report.data import Row
        from benchsuite.report.export.junit import junit_xml
        from benchsuite.report.export.markdown import comparison_markdown

        export(self._json, [replace(one, fail_on=tuple(self._fail_on)) for one in comparisons])
        self.write_markdown(comparison_markdown(comparisons, self.threshold, suite))
        if self._junit:
            write_output(self._junit, junit_xml([Row(comparison=one) for one in comparisons], self._fail_on).encode())
        if causes := {name for one in comparisons for name in one.regressions(self._fail_on)} - {*FAIL_ON}:
            warn(f"The exit status is {REGRESSION}, because of --fail-on {','.join(sorted(causes))}.")
        return status_of(comparisons, self._fail_on)

    def write_markdown(self, markdown: str) -> None:
        add_to_step_summary(markdown)
        if self._markdown:
            write_output(self._markdown, markdown.encode(errors="backslashreplace"))
