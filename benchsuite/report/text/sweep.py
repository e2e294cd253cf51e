"""Plans and sweeps as text, and the sections that compare the runs of a sweep with each other."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from benchsuite.analysis.environment import telling_apart
from benchsuite.document.blocks import Block, Notes, Only, Section
from benchsuite.document.table import Table
from benchsuite.document.text import as_text
from benchsuite.report.causes import cause_key
from benchsuite.report.text import nodes
from benchsuite.report.text.ranks import straggler_line
from benchsuite.report.text.run import as_measured, failure_line, interval_text, metric_cell, peak_bytes, throughput
from benchsuite.report.text.scaling import batch_sections, batch_text, scalings
from benchsuite.report.text.serving import Serving, servings
from benchsuite.report.text.suite import suite_in
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec
from benchsuite.results.units import MISSING, first_few, printable, scaled
from benchsuite.sweep.plan import Plan
from benchsuite.zoo.registry import user_file

MAX_NAMES = 8
_RUN_HEADERS = ("Model", "Test", "Device", "Batch", "Precision")
_RESULT_HEADERS = ("Step ms", "95% interval", "Throughput", "Peak", "Weights, data")
_RIGHT = ("Batch", "Step ms", "Throughput", "Peak")


def sweep_sections(results: Sequence[Result]) -> list[Block]:
    """List the sections about several runs together. `show`, Markdown and the page all have this list."""
    served = servings(results)
    return [*(serving.section() for serving in served), *_scaling_sections(results, served)]


def _scaling_sections(results: Sequence[Result], served: Sequence[Serving]) -> list[Block]:
    in_serving = {id(choice.result) for serving in served for choice in serving.choices}
    others = (result for result in results if id(result) not in in_serving)
    return [
        *(Only(["text"], section) for section in batch_sections(others)),
        *(scaling.section() for scaling in scalings(results)),
        *nodes.node_sections(results),
    ]


def _run_cells(spec: RunSpec, result: Result | None = None) -> list[str]:
    spec = result.spec if result and not spec.auto_batch else spec
    test, device = (MISSING, MISSING) if spec.auto_test else (spec.test, spec.device)
    return [spec.name, test, device, batch_text(spec, result), spec.precision or MISSING]


def _sources(spec: RunSpec) -> list[str]:
    """A user's function brings its own weights and inputs."""
    return [
        "custom" if (user_file(spec.model) or spec.kind != "model") and one in ("random", "synthetic") else one
        for one in (spec.weights, spec.data)
    ]


def _axes(spec: RunSpec) -> list[str]:
    """The settings that take lists, apart from those that always have a column."""
    numbers = (
        f"{name}={getattr(spec, name)}"
        for name in ("threads", "seq_len", "new_tokens", "ranks", "nodes", "parallel", "node")
        if getattr(spec, name)
    )
    return [spec.backend if spec.compile else "eager", spec.quantize, *numbers]


def _entries_table(plan: Plan, headers: Sequence[str], rows: list[list[str]]) -> Table:
    """Make a table of the plan's first entries. It gets one more column if they differ in such settings."""
    texts = telling_apart([_axes(entry.spec) for entry in plan.entries]) if plan.entries else []
    if any(texts):
        at = len(_RUN_HEADERS)
        headers = ["Settings", *headers]
        rows = [[*row[:at], text, *row[at:]] for row, text in zip(rows, texts, strict=False)]
    return Table.of_rows([*_RUN_HEADERS, *headers], rows, _RIGHT)


def plan_text(plan: Plan, most_rows: int | None = None) -> str:
    rows = [[*_run_cells(entry.spec), *_sources(entry.spec)] for entry in plan.entries[:most_rows]]
    left_out = len(plan.entries) - len(rows)
    more = Notes([f"… and {left_out:,} more; --dry-run lists them all"]) if left_out else None
    heading = f"Plan: {len(plan.entries):,} run(s) {'on Slurm' if plan.slurm else 'on this machine'}"
    return as_text(Section(heading, [_entries_table(plan, ["Weights", "Data"], rows), more]))


def result_line(result: Result, told: set[str]) -> str:
    """`told` has the causes of failures that were printed before, and gets this one."""
    if result.timing is None:
        if (key := cause_key(result)) in told:
            return printable(f"{result.spec.label}: {result.status}, with a cause from above")
        told.add(key)
        return failure_line(result)
    found = f" at a batch of {result.spec.batch_size:,}" if result.batch_search else ""
    checked = ", and it passes the accuracy check" if result.accuracy else ""
    return printable(f"{result.spec.label}: ok: {as_measured(result.timing, result.timing.step_ms)} ms{found}{checked}")


def _result_cells(result: Result | None) -> list[str]:
    if result is None or (timing := result.timing) is None:
        return [MISSING] * len(_RESULT_HEADERS)
    used = f"{result.weights}, {result.data}" if result.weights else MISSING
    return [
        as_measured(timing, timing.step_ms),
        interval_text(timing),
        throughput(timing),
        scaled(peak_bytes(result), "B"),
        used,
    ]


def serving_text(serving: Serving) -> str:
    return as_text(serving.section()) + "\n"


def failure_lines(results: Iterable[Result]) -> Iterator[str]:
    """Tell each cause once, with the first run that had it."""
    by_cause = defaultdict(list)
    for result in results:
        if result.status != "ok":
            by_cause[cause_key(result)].append(result)
    for first, *others in by_cause.values():
        yield failure_line(first)
        if others:
            names = list(dict.fromkeys(result.spec.name for result in others))
            yield printable(f"  {len(others):,} more run(s) have this cause: {first_few(names, MAX_NAMES)}")


def _closing_lines(results: Sequence[Result]) -> list[str]:
    lines = [
        f"{result.spec.label}: {straggler_line(result.distributed)}"
        for result in results
        if result.distributed and result.distributed.straggler is not None
    ]
    lines += nodes.conclusions(nodes.rankings_of(results), results)
    lines += failure_lines(results)
    if warned := sum(bool(result.warnings) for result in results):
        lines.append(f"{warned} run(s) have warnings. `benchsuite show` prints each run in full.")
    return lines


def sweep_text(plan: Plan, results: Mapping[int, Result], states: Mapping[int, str]) -> str:
    """`states` has the state of each entry that has no result."""
    finished, rows, counts = list(results.values()), [], Counter[str]()
    on_gpu = any(result.gpu for result in finished)
    for index, entry in enumerate(plan.entries):
        result = results.get(index)
        state = result.status if result else states.get(index, "no result")
        counts[state] += 1
        rows.append([*_run_cells(entry.spec, result), state, *_result_cells(result)])
        if on_gpu:
            rows[-1].append(metric_cell("busy_share", result).text if result else MISSING)
    headers = ["Status", *_RESULT_HEADERS, "GPU busy"] if on_gpu else ["Status", *_RESULT_HEADERS]
    tally = ", ".join(f"{count} {state}" for state, count in counts.most_common())
    served, closing = servings(finished), Notes([*_closing_lines(finished), tally])
    if len(served) == 1 and len(served[0].choices) == counts["ok"] and len(finished) == len(rows):
        return as_text(served[0].section(), closing)
    suite = suite_in(finished)
    return as_text(
        suite.section() if suite else None,
        Notes([f"{each.title}. {each.answer()[0]}" for each in served if each.limit_ms or not suite]),
        _entries_table(plan, headers, rows),
        *_scaling_sections(finished, served),
        closing,
    )
