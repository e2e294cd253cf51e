"""How the throughput of one benchmark grows with its batch size, and with its ranks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean

from benchsuite.analysis.environment import Benchmark, hardware, settings
from benchsuite.document.blocks import Chart, Paragraph, Prose, Section
from benchsuite.document.table import Table, count, decimal, interval, numeric
from benchsuite.report.text.run import peak_bytes, rate, throughput, throughput_cell
from benchsuite.results.result import Result, Timing
from benchsuite.results.spec import COLLECTIVES, RunSpec
from benchsuite.results.units import MISSING, number, scaled, span


def _work(result: Result) -> int | None:
    """Of one rank in one step, in units that are the same for all runs of a benchmark."""
    if result.spec.kind != "script":
        return 1
    # A script may divide a fixed batch among its ranks.
    root = result.profile.layers[0] if result.profile else None
    return root.forward_flops or None if root else None


@dataclass(frozen=True)
class Scaling:
    """The run with the fewest ranks is the first."""

    title: str
    runs: list[tuple[Result, Timing]]

    def efficiency(self, result: Result, timing: Timing) -> float | None:
        first, first_timing = self.runs[0]
        work, first_work = _work(result), _work(first)
        return work / first_work * first_timing.step_ms / timing.step_ms if work and first_work else None

    def speedup(self, result: Result, timing: Timing) -> float | None:
        efficiency = self.efficiency(result, timing)
        return efficiency and efficiency * (result.spec.ranks or 1) / (self.runs[0][0].spec.ranks or 1)

    def section(self) -> Section:
        points = [
            [result.spec.ranks, self.speedup(result, timing), f"{throughput(timing)}, {efficiency:.0%}"]
            for result, timing in self.runs
            if (efficiency := self.efficiency(result, timing))
        ]
        chart = Chart({"kind": "scaling", "points": points}, "Speedup by the number of ranks")
        notes = (Paragraph(Prose(note), "muted") for note in self._notes())
        return Section(self.title, [self._table().named(self.title), *notes, chart])

    def _table(self) -> Table:
        rows = []
        for result, timing in self.runs:
            ranks = result.distributed.ranks if result.distributed else []
            is_split = bool(ranks) and ranks[0].compute_ms is not None
            rows.append(
                {
                    "Ranks": count(result.spec.ranks),
                    "Nodes": count(result.spec.nodes),
                    "Step ms": decimal(timing.step_ms),
                    "95% interval": interval(timing.ci95_ms),
                    "Throughput": throughput_cell(timing),
                    "Speedup": numeric(self.speedup(result, timing), "{:.2f}×"),
                    "Efficiency": numeric(self.efficiency(result, timing), "{:.0%}"),
                    "Communication ms": decimal(ranks[0].communication_ms if is_split else None),
                    "Waiting ms": decimal(fmean(rank.waiting_ms or 0 for rank in ranks) if is_split else None),
                }
            )
        return replace(Table.of(rows), result_ids=[result.id for result, _ in self.runs])

    def _notes(self) -> list[str]:
        notes = [
            f"Efficiency is the throughput of each rank, against the run with {self.runs[0][0].spec.ranks} rank(s)."
        ]
        if self.runs[0][0].spec.kind == "script":
            notes.append("A script chooses its own batch, so its throughput is taken from the FLOPs in the profile.")
        if shared := [str(result.spec.ranks) for result, _ in self.runs if "threads" in result.warning_codes]:
            notes.append(f"With {' and '.join(shared)} ranks, they shared cores. That says nothing about scaling.")
        return notes


def scalings(results: Iterable[Result]) -> list[Scaling]:
    """One for each benchmark that was measured with several numbers of ranks."""
    groups: dict[tuple[str, Hashable], list[tuple[Result, Timing]]] = defaultdict(list)
    for result in sorted(results, key=lambda result: result.spec.ranks or 0):
        if result.timing and result.spec.ranks and not result.spec.node and result.spec.model != COLLECTIVES:
            spec = replace(result.spec, ranks=None, nodes=1)
            others = settings(replace(spec, parallel=None, seq_len=None))
            title = " ".join(filter(None, ["Scaling of", spec.label, others, "compiled" if spec.compile else ""]))
            groups[title, (Benchmark.of(spec), *hardware(result).values())].append((result, result.timing))
    return [Scaling(title, runs) for (title, _), runs in groups.items() if len({run.spec.ranks for run, _ in runs}) > 1]


def batch_text(spec: RunSpec, result: Result | None) -> str:
    if result and result.batch_search:
        return f"{result.spec.batch_size} (auto)"
    return "auto" if spec.auto_batch else str(spec.batch_size or MISSING)


def batch_sections(results: Iterable[Result]) -> Iterator[Section]:
    """Yield one for each benchmark that was measured at several batch sizes."""
    groups: dict[str, list[tuple[Result, Timing]]] = defaultdict(list)
    for result in sorted(results, key=lambda result: result.spec.batch_size or 0):
        if result.timing and result.spec.batch_size:
            spec = result.spec
            name = f"{spec.name} {spec.test} {spec.device} {spec.precision} {settings(spec)}".strip()
            if spec.compile and "backend=" not in name:
                name += " compiled"
            groups[name].append((result, result.timing))
    for name, runs in sorted(groups.items()):
        if len(runs) > 1:
            rows = [
                [
                    batch_text(result.spec, result),
                    number(timing.step_ms, 3),
                    span(timing.ci95_ms),
                    number(timing.step_ms / (result.spec.global_batch_size or 1), 3),
                    throughput(timing),
                    f"{rate(timing) / rate(runs[0][1]):.2f}×",
                    scaled(peak_bytes(result), "B"),
                ]
                for result, timing in runs
            ]
            headers = ["Batch", "Step ms", "95% interval", "ms/sample", "Throughput", "Gain", "Peak"]
            yield Section(f"Scaling of {name}", [Table.of_rows(headers, rows, right=set(headers) - {"95% interval"})])
