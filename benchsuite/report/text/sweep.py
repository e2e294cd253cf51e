"""Plans and sweeps as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from benchsuite.analysis.environment import settings, telling_apart
from benchsuite.report.metrics import cell
from benchsuite.report.text import nodes
from benchsuite.report.text.ranks import straggler_line
from benchsuite.report.text.run import failure_line, peak_bytes, rate, throughput
from benchsuite.report.text.scaling import scalings
from benchsuite.report.text.serving import Serving, servings
from benchsuite.report.text.tables import grid_text, table
from benchsuite.results.result import Result, Timing
from benchsuite.results.spec import RunSpec
from benchsuite.results.units import MISSING, number, printable, scaled, span
from benchsuite.sweep.plan import Plan
from benchsuite.zoo.registry import user_file

_RUN_HEADERS = ("Model", "Test", "Device", "Batch", "Precision")


def _batch(spec: RunSpec, result: Result | None) -> str:
    if result and result.batch_search:
        return f"{result.spec.batch_size} (auto)"
    return "auto" if spec.auto_batch else str(spec.batch_size or MISSING)


def _run_cells(spec: RunSpec, result: Result | None = None) -> list[object]:
    spec = result.spec if result and not spec.auto_batch else spec
    test, device = (MISSING, MISSING) if spec.auto_test else (spec.test, spec.device)
    return [spec.model, test, device, _batch(spec, result), spec.precision or MISSING]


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


def _with_settings(plan: Plan, rows: list[list[object]], headers: list[str]) -> list[list[object]]:
    """Adds a column, also to `headers`, if the runs differ in such settings."""
    texts = telling_apart([_axes(entry.spec) for entry in plan.entries]) if plan.entries else []
    if not any(texts):
        return rows
    at = len(_RUN_HEADERS)
    headers.insert(at, "Settings")
    return [[*row[:at], text, *row[at:]] for row, text in zip(rows, texts, strict=False)]


def plan_text(plan: Plan, most_rows: int | None = None) -> str:
    rows = [[*_run_cells(entry.spec), *_sources(entry.spec)] for entry in plan.entries[:most_rows]]
    left_out = len(plan.entries) - len(rows)
    more = f"\n… and {left_out:,} more; --dry-run lists them all" if left_out else ""
    heading = f"Plan: {len(plan.entries):,} run(s) {'on Slurm' if plan.slurm else 'on this machine'}"
    rows = _with_settings(plan, rows, headers := [*_RUN_HEADERS, "Weights", "Data"])
    return f"{heading}\n{table(headers, rows)}{more}"


def result_line(result: Result) -> str:
    if result.timing is None:
        return failure_line(result)
    found = f" at a batch of {result.spec.batch_size:,}" if result.batch_search else ""
    return printable(f"{result.spec.label}: ok: {result.timing.median_ms:,.3f} ms{found}")


def _result_cells(result: Result) -> list[str]:
    if (timing := result.timing) is None:
        return [MISSING] * 5
    used = f"{result.weights}, {result.data}" if result.weights else MISSING
    return [
        number(timing.median_ms, 3),
        span(timing.ci95_ms),
        throughput(timing),
        scaled(peak_bytes(result), "B"),
        used,
    ]


def _scaling_tables(results: Iterable[Result]) -> Iterator[str]:
    """One for each benchmark that was measured at several batch sizes."""
    groups: dict[str, list[tuple[Result, Timing]]] = defaultdict(list)
    for result in sorted(results, key=lambda result: result.spec.batch_size or 0):
        if result.timing and result.spec.batch_size:
            spec = result.spec
            name = f"{spec.model} {spec.test} {spec.device} {spec.precision} {settings(spec)}".strip()
            groups[name + " compiled" * (spec.compile and "backend=" not in name)].append((result, result.timing))
    for name, runs in sorted(groups.items()):
        if len(runs) > 1:
            rows = [
                [
                    _batch(result.spec, result),
                    number(timing.median_ms, 3),
                    span(timing.ci95_ms),
                    number(timing.median_ms / (result.spec.global_batch_size or 1), 3),
                    throughput(timing),
                    f"{rate(timing) / rate(runs[0][1]):.2f}×",
                    scaled(peak_bytes(result), "B"),
                ]
                for result, timing in runs
            ]
            headers = ["Batch", "Median ms", "95% interval", "ms/sample", "Throughput", "Gain", "Peak"]
            yield f"{printable(f'Scaling of {name}')}\n{table(headers, rows)}\n"


def serving_text(serving: Serving) -> str:
    grid = serving.grid()
    rows = [[cell.text for cell in row] for row in grid.rows]
    return "\n".join([printable(serving.title), table(grid.headers, rows), *serving.notes(), ""])


def _of_ranks_and_nodes(results: list[Result]) -> Iterator[str]:
    ranked = nodes.rankings_of(results)
    parts = [(each.title, each.grid(), each.notes()) for each in scalings(results)]
    parts += [(nodes.title(each), nodes.grid(each), list(nodes.notes(each))) for each in ranked]
    for title, grid, notes in parts:
        yield "\n".join([printable(title), grid_text(grid), *map(printable, notes), ""])
    for result in results:
        if result.distributed and result.distributed.straggler is not None:
            yield printable(f"{result.spec.label}: {straggler_line(result.distributed)}")
    yield from map(printable, nodes.conclusions(ranked, results))


def sweep_text(plan: Plan, results: Mapping[int, Result], states: Mapping[int, str]) -> str:
    """`states` has the state of each entry that has no result."""
    rows = []
    counts: Counter[str] = Counter()
    on_gpu = any(result.gpu for result in results.values())
    for index, entry in enumerate(plan.entries):
        result = results.get(index)
        state = result.status if result else states.get(index, "no result")
        counts[state] += 1
        rows.append([*_run_cells(entry.spec, result), state, *(_result_cells(result) if result else [MISSING] * 5)])
        if on_gpu:
            rows[-1].append(cell("busy_share", result).text if result else MISSING)
    headers = [*_RUN_HEADERS, "Status", "Median ms", "95% interval", "Throughput", "Peak", "Weights, data"]
    headers += ["GPU busy"] * on_gpu
    served = servings(results.values())
    in_serving = {id(choice.result) for each in served for choice in each.choices}
    others = (result for result in results.values() if id(result) not in in_serving)
    lines = [
        table(headers, _with_settings(plan, rows, headers)),
        "",
        *_scaling_tables(others),
        *map(serving_text, served),
        *_of_ranks_and_nodes(list(results.values())),
    ]
    lines += (failure_line(result) for result in results.values() if result.status != "ok")
    if warned := sum(bool(result.warnings) for result in results.values()):
        lines.append(f"{warned} run(s) have warnings. To see them, run `benchsuite show FILE`.")
    lines.append(printable(", ".join(f"{count} {state}" for state, count in counts.most_common())))
    return "\n".join(lines)
