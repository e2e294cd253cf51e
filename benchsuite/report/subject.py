"""What a report is about, whichever form it takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from benchsuite.analysis.circumstances import Benchmark, settings
from benchsuite.analysis.trends import Trend
from benchsuite.report import findings
from benchsuite.results.comparison import Change, Comparison
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class Row:
    """One benchmark. With `spec` alone it was planned and has no result; a stored comparison comes with neither."""

    spec: RunSpec | None = None
    result: Result | None = None
    comparison: Comparison | None = None
    trend: Trend | None = None

    @property
    def benchmark(self) -> Benchmark:
        if self.spec:
            return Benchmark.of(self.spec)
        return Benchmark(*(getattr(self.comparison, name) for name in Benchmark._fields))

    @property
    def settings(self) -> str:
        return settings(self.spec) if self.spec else getattr(self.comparison, "settings", "")

    @property
    def label(self) -> str:
        return findings.label_of(self.benchmark, self.settings)

    @property
    def status(self) -> str | None:
        return self.result.status if self.result else "no result" if self.spec else None


@dataclass(frozen=True, kw_only=True)
class Subject:
    """`against` names the baseline. `changes` is null unless a history was searched, and `notes` say what is left out.

    A results folder's rows are each benchmark's last run, and `every_result` reads all the others too.
    """

    title: str
    rows: list[Row]
    threshold: float | None
    against: str | None = None
    changes: list[Change] | None = None
    notes: list[str] = field(default_factory=list)
    every_result: Callable[[], Iterator[Result]] | None = None

    @property
    def results(self) -> list[Result]:
        return [row.result for row in self.rows if row.result]

    @property
    def comparisons(self) -> list[Comparison]:
        return [row.comparison for row in self.rows if row.comparison]
