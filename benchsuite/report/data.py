"""The data of a report, for all output formats."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from benchsuite.analysis.environment import Benchmark, hardware, hardware_name, settings, telling_apart, workload
from benchsuite.analysis.trends import Trend
from benchsuite.report import findings
from benchsuite.report.text.suite import Suite
from benchsuite.results.comparison import FAIL_ON, Change, Comparison, Regression
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class Row:
    """One benchmark. A planned run without a result has only `spec`, and a stored comparison only `comparison`.

    `tag` distinguishes rows that would have the same label. Of a `stale` run, only a regression counts.
    """

    spec: RunSpec | None = None
    result: Result | None = None
    comparison: Comparison | None = None
    trend: Trend | None = None
    tag: str = ""
    stale: bool = False
    # The last lines of the log, if the run failed.
    log_end: str = ""

    @property
    def benchmark(self) -> Benchmark:
        if self.spec:
            return Benchmark.shown(self.spec)
        return Benchmark(
            **{name: getattr(self.comparison, name) for name in Benchmark._fields if hasattr(self.comparison, name)}
        )

    @property
    def settings(self) -> str:
        return settings(self.spec) if self.spec else getattr(self.comparison, "settings", "")

    @property
    def batch_is_unknown(self) -> bool:
        return bool(self.spec and self.spec.auto_batch and not (self.result and self.result.batch_search))

    @property
    def remarks(self) -> str:
        return " ".join(filter(None, [self.settings, self.tag and f"({self.tag})"]))

    @property
    def label(self) -> str:
        return findings.label_of(self.benchmark, self.remarks, auto_batch=self.batch_is_unknown)

    @property
    def description(self) -> list[str]:
        """Its machine and its work, which tell it from another row with the same label."""
        if isinstance(self.comparison, Change):
            return [self.comparison.hardware]
        if self.result is None:
            return []
        facts = workload(self.result)
        if location := self.result.spec.location:
            facts["in"] = location
        return [hardware_name(hardware(self.result)), *(f"{name} {value}" for name, value in facts.items())]

    @property
    def status(self) -> str | None:
        return self.result.status if self.result else "no result" if self.spec else None


@dataclass(frozen=True, kw_only=True)
class ReportData:
    """`against` names the baseline. `changes` is None unless a history was searched, and `notes` say what is left out.

    A results folder's rows are each benchmark's last run, and `every_result` reads all the others too.
    """

    title: str
    rows: list[Row]
    threshold: float | None
    against: str | None = None
    changes: list[Change] | None = None
    notes: list[str] = field(default_factory=list)
    every_result: Callable[[], Iterator[Result]] | None = None
    fail_on: tuple[Regression, ...] = FAIL_ON
    # The rows against their baselines.
    suite: Suite | None = None
    # Of a results folder: the runs that were made together with the rows' runs, by sweep, the newest first.
    sweeps: list[list[Result]] | None = None

    @property
    def results(self) -> list[Result]:
        return [row.result for row in self.rows if row.result and not row.stale]

    @property
    def comparisons(self) -> list[Comparison]:
        return [row.comparison for row in self.rows if row.comparison]


def with_tags(rows: Sequence[Row]) -> list[Row]:
    """Adds tags. A change gets its date, and rows with the same label get their differences in machine or work."""
    by_label = defaultdict(list)
    for at, row in enumerate(rows):
        if row.result or row.comparison:
            by_label[row.label].append(at)
    tagged = list(rows)
    for places in by_label.values():
        for at, tag in zip(places, telling_apart([rows[at].description for at in places]), strict=True):
            change = rows[at].comparison
            day = f"from {change.date[:10]}" if isinstance(change, Change) else ""
            tagged[at] = replace(rows[at], tag=", ".join(filter(None, [day, tag])))
    return tagged
