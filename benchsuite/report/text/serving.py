"""The table that compares ways to serve one model, and marks the best trade-offs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from benchsuite.analysis.environment import hardware
from benchsuite.document.blocks import Chart, Paragraph, Section
from benchsuite.document.table import Cell, Table, byte_size, count, decimal, numeric, percent, words
from benchsuite.report.text.run import peak_bytes, rate, rate_unit, throughput, throughput_cell
from benchsuite.results.result import Result, Timing
from benchsuite.results.units import scaled

# Values within this share of each other count as equal.
SAME_WITHIN = 0.03
# The same for the cosine similarity and the share of equal predictions, as a difference.
SAME_AGREEMENT = 0.001


def _settings(result: Result) -> dict[str, Cell]:
    spec = result.spec
    return {
        "Back end": words(spec.backend if spec.compile else "eager"),
        "Quantize": words(spec.quantize),
        "Precision": words(spec.precision),
        "Threads": count(result.machine.threads if result.machine else spec.threads),
        "Batch": count(spec.batch_size),
    }


@dataclass(frozen=True)
class Choice:
    result: Result
    timing: Timing

    @property
    def latency_ms(self) -> float:
        return self.timing.p50_ms or self.timing.median_ms

    @property
    def tail_ms(self) -> float:
        """The p99. Of under 100 steps, that is the slowest one."""
        return self.timing.p99_ms or max(map(max, self.timing.samples_ms))

    @property
    def agreement(self) -> float | None:
        if (accuracy := self.result.accuracy) is None:
            return None
        return accuracy.cosine if accuracy.top1 is None else accuracy.top1

    @property
    def name(self) -> str:
        cells = {header: cell.text for header, cell in _settings(self.result).items()}
        parts = [cells[header] for header in ("Back end", "Quantize", "Precision") if cells[header] != "none"]
        return f"{' '.join(parts)}, batch {cells['Batch']}, {cells['Threads']} thread(s)"

    def beats(self, other: "Choice") -> bool:
        """It is better in one way, and worse in none. Without --accuracy, it must also have the same arithmetic."""
        costs = [(self.latency_ms, other.latency_ms), (rate(other.timing), rate(self.timing))]
        memory = peak_bytes(self.result), peak_bytes(other.result)
        costs += [(memory[0], memory[1])] if memory[0] and memory[1] else []
        gains = [(its > (1 + SAME_WITHIN) * own) - (own > (1 + SAME_WITHIN) * its) for own, its in costs]
        if self.agreement is not None and other.agreement is not None:
            lead = self.agreement - other.agreement
            gains.append((lead > SAME_AGREEMENT) - (lead < -SAME_AGREEMENT))
        elif self._arithmetic not in (other._arithmetic, ("none", "fp32"), ("none", "torch_default")):
            return False
        return max(gains) > 0 <= min(gains)

    @property
    def _arithmetic(self) -> tuple[str, str | None]:
        return self.result.spec.quantize, self.result.spec.precision


@dataclass(frozen=True)
class Serving:
    """The runs of one model that do the same work for each sample."""

    title: str
    choices: list[Choice]

    def is_best(self, choice: Choice) -> bool:
        return not any(other.beats(choice) for other in self.choices)

    @property
    def limit_ms(self) -> float | None:
        return self.choices[-1].result.spec.max_latency_ms

    @property
    def chosen(self) -> Choice | None:
        within = (each for each in self.choices if each.timing.p99_ms and each.timing.p99_ms <= (self.limit_ms or 0))
        return max(within, key=lambda each: rate(each.timing), default=None)

    def section(self) -> Section:
        legend = "* No other run is better in one of latency, throughput, memory and accuracy, and worse in none."
        table = self._table().named(self.title)
        return Section(self.title, [*map(Paragraph, self.answer()), table, Paragraph(legend, "muted"), self._chart()])

    def _table(self) -> Table:
        rows, choices = [], sorted(self.choices, key=lambda each: -rate(each.timing))
        for choice in choices:
            result, timing, accuracy = choice.result, choice.timing, choice.result.accuracy
            top1, cosine = (accuracy.top1, accuracy.cosine) if accuracy else (None, None)
            rows.append(
                _settings(result)
                | {f"{name} ms": decimal(getattr(timing, f"{name}_ms")) for name in ("p50", "p90", "p99")}
                | {
                    "First token ms": decimal(timing.first_token_ms),
                    "Later token ms": decimal(timing.later_token_ms),
                    "Throughput": throughput_cell(timing),
                    "Peak": byte_size(peak_bytes(result)),
                    "Top-1": percent(top1),
                    "Cosine": numeric(cosine, "{:.4f}"),
                    "Best": words("chosen" if choice is self.chosen else "*" if self.is_best(choice) else None),
                }
            )
        return replace(Table.of(rows), result_ids=[choice.result.id for choice in choices])

    def _chart(self) -> Chart:
        points = []
        for choice in self.choices:
            timing, accuracy = choice.timing, choice.result.accuracy
            peak = scaled(peak_bytes(choice.result), "B")
            facts = [f"p50 {choice.latency_ms:,.3f} ms", throughput(timing), f"peak {peak}"]
            if timing.p99_ms:
                facts.append(f"p99 {timing.p99_ms:,.3f} ms")
            if accuracy and accuracy.agreement:
                facts.append(accuracy.agreement)
            backend, detail = choice.name.partition(",")[0], ", ".join(facts)
            latency_ms = choice.tail_ms if self.limit_ms else choice.latency_ms
            points.append([latency_ms, rate(timing), backend, self.is_best(choice), choice.name, detail])
        chosen = next((at for at, choice in enumerate(self.choices) if choice is self.chosen), None)
        unit, caption = (
            rate_unit(self.choices[0].timing),
            "Up and to the left is better. A filled point is one of the best trade-offs.",
        )
        if self.limit_ms:
            caption += " The dashed line is the limit. A run with under 100 steps is drawn at its slowest step."
        data = {"kind": "serving", "points": points, "limit_ms": self.limit_ms, "chosen": chosen, "unit": unit}
        return Chart(data, "Latency and throughput of each run", caption)

    def answer(self) -> list[str]:
        """Name the run with the highest throughput, within the limit if there is one."""
        if self.limit_ms is None:
            best = max(self.choices, key=lambda each: rate(each.timing))
            return [f"The highest throughput: {best.name}, at {throughput(best.timing)}."]
        within = f"a p99 within {self.limit_ms:,g} ms"
        notes = [f"No run has {within}."]
        if chosen := self.chosen:
            notes = [f"The highest throughput with {within}: {chosen.name}, at {throughput(chosen.timing)}."]
        if few := sum(each.timing.p99_ms is None and each.latency_ms <= self.limit_ms for each in self.choices):
            notes.append(f"{few} run(s) may be within it too, but have under 100 steps. Raise --steps.")
        return notes


def servings(results: Iterable[Result]) -> list[Serving]:
    """One for each model whose eval runs differ in more than their batch size, or have --max-latency."""
    groups: dict[tuple[object, ...], list[Choice]] = defaultdict(list)
    for result in results:
        if (
            result.timing
            and (spec := result.spec).test == "eval"
            and spec.kind == "model"
            and not (spec.ranks or spec.node)
        ):
            lengths = [
                f"{label} {value:,}"
                for label, value in (("sequence length", spec.seq_len), ("new tokens", spec.new_tokens))
                if value
            ]
            title = ", ".join([f"Serving {spec.name} on {spec.device}", *lengths])
            groups[title, *hardware(result).values()].append(Choice(result, result.timing))
    found = [Serving(str(key[0]), choices) for key, choices in groups.items()]
    return [
        each
        for each in found
        if each.limit_ms or len({tuple(_settings(choice.result).values())[:-1] for choice in each.choices}) > 1
    ]
