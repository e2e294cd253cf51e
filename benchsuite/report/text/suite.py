"""A suite's answer in one table: machines, versions or modes side by side, each against the first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import exp, hypot, log
from statistics import geometric_mean, median
from typing import Self

from benchsuite.analysis.environment import (
    Benchmark,
    Facts,
    agree,
    commit_of,
    hardware,
    hardware_name,
    knows_machine,
    settings,
    telling_apart,
    workload,
)
from benchsuite.document.blocks import Block, Folded, Notes, Paragraph, Prose, Quoted, Section, explanation
from benchsuite.document.table import EMPTY, Cell, Table, count, numeric, words
from benchsuite.report import findings
from benchsuite.report.text.run import peak_bytes, rate, rate_unit
from benchsuite.results.comparison import THRESHOLD, Comparison
from benchsuite.results.result import Result
from benchsuite.results.units import counted
from benchsuite.zoo import registry

MAX_MOVERS = 3
# The throughput of two runs can be compared although they differ in these.
_MODES = ("batch size", "precision", "quantize", "ranks", "weights", "data")
_METHOD = (
    "The speed-up is the geometric mean of the ratios of throughput, in the runs that are ok on both sides. Compile"
    " time is the median. Memory is the geometric mean of the ratios of the peaks, at the same batch size and device."
)


@dataclass(frozen=True, kw_only=True)
class SideRun:
    """One run against that of the first side. `margin` is half the width of the interval of log(`speedup`)."""

    label: str
    model: str
    status: str
    speedup: float | None = None
    margin: float | None = None
    is_paired: bool = False
    compile_s: float | None = None
    memory_ratio: float | None = None

    @classmethod
    def of(cls, result: Result, first: Result | None = None) -> Self:
        compilation = result.compilation or result.export
        benchmark = Benchmark.shown(result.spec)
        run = cls(
            label=findings.label_of(benchmark, settings(result.spec)),
            model=benchmark.model,
            status=result.status,
            compile_s=compilation.seconds if compilation else None,
        )
        if not (first and first.timing and result.timing and _do_the_same(first, result)):
            return run
        from benchsuite.analysis.unpaired import StepTimes, of_runs  # It imports numpy and scipy.

        estimate = of_runs(StepTimes.of(first.timing), StepTimes.of(result.timing), 0.0)
        old_bytes, new_bytes = peak_bytes(first), peak_bytes(result)
        is_alike = (first.spec.device_type, first.spec.batch_size) == (result.spec.device_type, result.spec.batch_size)
        return replace(
            run,
            speedup=rate(result.timing) / rate(first.timing),
            margin=_margin(estimate.interval() if estimate else None),
            memory_ratio=new_bytes / old_bytes if old_bytes and new_bytes and is_alike else None,
        )

    def judged_by(self, comparison: Comparison) -> Self:
        """A verdict's ratio may come from pairs or from a history, which say more than two runs do."""
        if not comparison.ratio:
            return self
        is_paired = bool(comparison.pairs) or comparison.method == "pairs"
        return replace(self, speedup=1 / comparison.ratio, margin=_margin(comparison.ci95), is_paired=is_paired)


@cache
def _domain(model: str) -> str:
    return registry.metadata_of(model).domain if model in registry.names() else "custom"


def _margin(ci95: tuple[float, float] | None) -> float | None:
    return log(ci95[1] / ci95[0]) / 2 if ci95 else None


def _do_the_same(old: Result, new: Result) -> bool:
    """Whether a unit of throughput is the same work in both."""
    assert old.timing and new.timing
    before, after = ({name: value for name, value in workload(one).items() if name not in _MODES} for one in (old, new))
    return before == after and rate_unit(old.timing) == rate_unit(new.timing)


def mean_speedup(runs: Iterable[SideRun]) -> tuple[float, tuple[float, float] | None] | None:
    """The geometric mean, and its 95% interval if each run has one.

    The noise of single runs averages out. A machine's drift does not, so without pairs half a run's margin stays.
    """
    measured = [run for run in runs if run.speedup]
    if not measured:
        return None
    mean, margins = geometric_mean(run.speedup or 1 for run in measured), [run.margin or 0.0 for run in measured]
    if any(run.margin is None for run in measured):
        return mean, None
    drift = median(0.0 if run.is_paired else each / 2 for run, each in zip(measured, margins, strict=True))
    margin = max(hypot(*margins) / len(margins), drift)
    return mean, (mean * exp(-margin), mean * exp(margin))


def _times(speedup: float) -> str:
    return f"{speedup:.2f}×"


def _cells(runs: Sequence[SideRun]) -> dict[str, Cell]:
    passed = sum(run.status == "ok" for run in runs)
    compile_s = [run.compile_s for run in runs if run.compile_s is not None]
    memory = [run.memory_ratio for run in runs if run.memory_ratio]
    mean, ci95 = mean_speedup(runs) or (None, None)
    return {
        "Passed": Cell(f"{passed} of {len(runs)} ({passed * 100 // len(runs)}%)", passed / len(runs), own=True),
        "Compared": count(sum(bool(run.speedup) for run in runs) or None),
        "Speed-up": numeric(mean, "{:.2f}×"),
        "95% interval": Cell(f"{ci95[0]:.2f} – {ci95[1]:.2f}", ci95[1] / ci95[0], own=True) if ci95 else EMPTY,
        "Compile s": numeric(median(compile_s) if compile_s else None, "{:,.1f}"),
        "Memory": numeric(geometric_mean(memory) if memory else None, "{:.2f}×"),
    }


@dataclass(frozen=True)
class Suite:
    """`names` say what each side is. `sides` has their runs, and the first is the one that the others are against."""

    names: Sequence[str]
    sides: Sequence[Sequence[SideRun]]
    # For each later side, how many runs of the first it has no match for. Empty if verdicts say so.
    lacking: Sequence[int] = ()

    @classmethod
    def of_results(cls, names: Sequence[str], sides: Sequence[Sequence[Result]]) -> Self:
        from benchsuite.analysis.matching import latest_of, matched
        from benchsuite.analysis.verdict import compare

        first, *others = map(latest_of, sides)
        later, lacking = [], []
        for matches in (matched(first, side) for side in others):
            compared = zip(matches, compare(matches, THRESHOLD), strict=True)
            later.append([SideRun.of(new, old).judged_by(found) for (old, new), found in compared if new])
            lacking.append(len(matches) - len(later[-1]))
        return cls(names, [list(map(SideRun.of, first.values())), *later], lacking)

    @classmethod
    def of_comparisons(
        cls, names: Sequence[str], compared: Iterable[tuple[Result | None, Result | None, Comparison]]
    ) -> Self | None:
        """None if under two runs have a speed-up. The results are None if only the comparison is known."""
        old_runs, new_runs = [], []
        for old, new, comparison in compared:
            alone = SideRun(label=findings.label(comparison), model=comparison.model, status="ok")
            if old or comparison.verdict != "added":
                old_runs.append(SideRun.of(old) if old else replace(alone, status=_status(comparison.old_ms)))
            if new or comparison.verdict != "missing":
                run = SideRun.of(new, old) if new else replace(alone, status=_status(comparison.new_ms))
                new_runs.append(run.judged_by(comparison))
        return cls(names, [old_runs, new_runs]) if sum(bool(run.speedup) for run in new_runs) > 1 else None

    @property
    def _letters(self) -> list[str]:
        return [chr(ord("A") + at) if len(self.sides) <= 26 else f"#{at + 1}" for at in range(len(self.sides))]

    def headline(self) -> str:
        """It names no side, because a side's name may be a user's text."""
        means = ((letter, mean_speedup(runs)) for letter, runs in zip(self._letters, self.sides, strict=True))
        return ", ".join(
            f"{letter} is {_times(mean[0])} as fast as {self._letters[0]}" for letter, mean in means if mean
        )

    def _answers(self) -> list[str]:
        lines = []
        for letter, runs in list(zip(self._letters, self.sides, strict=True))[1:]:
            if (found := mean_speedup(runs)) is None:
                lines.append(f"{letter} has no run that can be compared with one of {self._letters[0]}")
                continue
            (mean, ci95), compared = found, counted(sum(bool(run.speedup) for run in runs), "run")
            interval = f"95% interval {ci95[0]:.2f} to {ci95[1]:.2f}" if ci95 else "no interval"
            lines.append(f"{letter} is {_times(mean)} as fast as {self._letters[0]} in {compared} ({interval})")
        lacking = zip(self._letters[1:], self.lacking, strict=False)
        return lines + [
            f"{letter} lacks {counted(runs, 'run')} of {self._letters[0]}" for letter, runs in lacking if runs
        ]

    def section(self, *, each_run: bool = False) -> Section:
        names = (Prose(f"{letter}: ", Quoted(name)) for letter, name in zip(self._letters, self.names, strict=True))
        blocks: list[Block] = [
            Notes([*(Prose(f"{line}.") for line in self._answers()), *names]),
            self._table().named("The sides by domain"),
            *map(Paragraph, self._movers()),
            explanation(_METHOD),
            Folded("Each run's speed-up", [self._runs_table().named("Each run's speed-up")]) if each_run else None,
        ]
        return Section(Prose("Side by side"), blocks)

    def _table(self) -> Table:
        groups: dict[tuple[str, int], list[SideRun]] = defaultdict(list)
        for at, runs in enumerate(self.sides):
            for run in runs:
                groups["", at].append(run)
                groups[_domain(run.model), at].append(run)
        has_domains = len({domain for domain, _ in groups}) > 2
        return Table.of(
            {"Domain": Cell(domain or "all", own=True), "Side": Cell(self._letters[at], own=True), **_cells(runs)}
            for (domain, at), runs in sorted(groups.items(), key=lambda item: item[0])
            if has_domains or not domain
        )

    def _movers(self) -> Iterator[str]:
        """Name the runs that pull each mean up and down most. A change within its own interval is not named."""
        for letter, runs in zip(self._letters, self.sides, strict=True):
            changed = [(run.speedup, run) for run in runs if run.speedup and abs(log(run.speedup)) > (run.margin or 0)]
            changed.sort(key=lambda pair: -abs(log(pair[0])))
            for verb, is_gain in (("gains", True), ("loses", False)):
                parts: list[str] = []
                for speedup, run in [pair for pair in changed if (pair[0] > 1) == is_gain][:MAX_MOVERS]:
                    parts += [", " if parts else "", Quoted(" ".join(run.label.split()[:2])), f" {_times(speedup)}"]
                if parts:
                    yield Prose(f"{letter} {verb} most in ", *parts, ".")

    def _runs_table(self) -> Table:
        return Table.of(
            {
                "Benchmark": words(run.label),
                "Side": Cell(letter, own=True),
                "Status": EMPTY if run.status == "ok" else Cell(run.status, own=True),
                **{header: cell for header, cell in _cells([run]).items() if header not in ("Passed", "Compared")},
            }
            for letter, runs in list(zip(self._letters, self.sides, strict=True))[1:]
            for run in sorted(runs, key=lambda run: -(run.speedup or 0))
        )


def _status(step_ms: float | None) -> str:
    return "ok" if step_ms else "failed"


def _mode(result: Result, machine: Facts) -> tuple[str, ...]:
    spec = result.spec
    modes = ["compiled" if spec.compile else "eager", "channels-last" * spec.channels_last]
    precision = spec.precision if spec.kind == "model" else None
    others = settings(replace(spec, script_args=[])).split()
    return tuple(filter(None, [hardware_name(machine), spec.device_type, precision, *modes, *others]))


def named_sides(sides: Sequence[tuple[str, Iterable[Result]]]) -> list[str]:
    """Add to each name what all its runs share, if that tells it from another side."""
    shared = []
    for _, results in sides:
        each = [
            [*_mode(result, hardware(result)), *_versions(result)] for result in results if knows_machine(result)
        ] or [[]]
        shared.append([phrase for phrase in each[0] if all(phrase in other for other in each)])
    return [f"{name} ({own})" if own else name for (name, _), own in zip(sides, telling_apart(shared), strict=True)]


def _versions(result: Result) -> list[str]:
    facts: Mapping[str, str | None] = {
        "torch": (result.machine.packages or {}).get("torch") if result.machine else None,
        "commit": commit_of(result.source),
    }
    return [f"{name} {value}" for name, value in facts.items() if value]


def suite_of(comparisons: Sequence[Comparison]) -> Suite | None:
    """For comparisons whose results are not at hand."""
    names = ("side A", "side B") if any(one.pairs for one in comparisons) else ("the old runs", "the new runs")
    return Suite.of_comparisons(names, ((None, None, one) for one in comparisons))


def suite_in(results: Sequence[Result]) -> Suite | None:
    """Divide runs by their machine and their mode. None unless two such sides have two models in common."""
    machines = [hardware(result) for result in results if knows_machine(result)]
    groups: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result in results:
        if not (result.spec.ranks or result.spec.node):
            machine = hardware(result)
            if not knows_machine(result):  # It failed early, so its machine is the first that fits.
                is_cpu = result.spec.device_type == "cpu"
                fitting = (each for each in machines if agree(machine, each) and ("device" not in each) == is_cpu)
                machine = next(fitting, machine)
            groups[_mode(result, machine)].append(result)
    models = {mode: {result.spec.name for result in side} for mode, side in groups.items()}
    first = max(models.values(), key=len, default=set())
    modes = [mode for mode in groups if len(models[mode] & first) > 1]
    if len(modes) < 2:
        return None
    suite = Suite.of_results(telling_apart(modes), [groups[mode] for mode in modes])
    return suite if any(map(mean_speedup, suite.sides)) else None
