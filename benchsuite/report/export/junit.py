"""Runs and comparisons as JUnit XML, which CI systems show as a list of tests."""

from collections import Counter
from collections.abc import Collection, Sequence
from xml.etree import ElementTree

from benchsuite.report import findings
from benchsuite.report.data import ReportData, Row
from benchsuite.results.comparison import Regression
from benchsuite.results.units import printable


def _outcome(row: Row, fail_on: Collection[Regression]) -> tuple[str, str] | None:
    """The element that a test has unless it passed, and its message."""
    comparison, result = row.comparison, row.result
    if comparison and (found := comparison.regressions(fail_on)):
        return "failure", ", ".join(found)
    if result and not result.timing:
        return "error" if result.failed else "skipped", f"{result.status}: {result.error}"
    if comparison and comparison.verdict in ("added", "missing", "incomparable"):
        has_failed = not comparison.new_ms and comparison.verdict == "incomparable"
        return "error" if has_failed else "skipped", f"not compared: {comparison.verdict}"
    if comparison and comparison.verdict == "broken":
        return "error", "broken"
    return None if comparison or result else ("error", "no result")


def junit_xml(rows: Sequence[Row], fail_on: Collection[Regression]) -> str:
    root = ElementTree.Element("testsuites")
    suite, counts = ElementTree.SubElement(root, "testsuite", name="benchsuite"), Counter[str]()
    for row in rows:
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(row.benchmark.model), name=printable(row.label)
        )
        if row.result and row.result.duration_s is not None:
            case.set("time", f"{row.result.duration_s:.3f}")
        lines = []
        if comparison := row.comparison:
            lines = [
                comparison.verdict,
                *filter(None, [findings.ratio_line(comparison)]),
                *findings.details(comparison, ()),
            ]
        text = "\n".join(map(printable, lines))
        if outcome := _outcome(row, fail_on):
            counts[outcome[0]] += 1
            ElementTree.SubElement(case, outcome[0], message=printable(outcome[1])).text = text
        elif text:
            ElementTree.SubElement(case, "system-out").text = text
    totals = {
        "tests": len(rows),
        "failures": counts["failure"],
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    suite.attrib |= {name: str(count) for name, count in totals.items()}
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def report_junit(report: ReportData) -> str:
    return junit_xml([row for row in report.rows if not row.stale], report.fail_on)
