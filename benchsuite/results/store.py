"""The store: one JSON file for each run. It writes them, finds them in a folder, packed or not, and checks them."""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from benchsuite import __version__
from benchsuite.errors import UsageError
from benchsuite.results import packed
from benchsuite.results.atomic import write_atomically, write_output
from benchsuite.results.comparison import Change, Comparison
from benchsuite.results.masked import masked_comparison, masked_result
from benchsuite.results.result import SCHEMA_VERSION, Result, Status, Verdict
from benchsuite.results.spec import RunSpec, upgrade_spec

_SURROGATE = re.compile("[\ud800-\udfff]")
# A sweep's plan is JSON, but has another suffix so that *.json matches only results. Subfolders have no results.
PLAN = "plan.sweep"
MIN_MS, MAX_MS = 1e-9, 1e12
# Comparisons, histories and the table of layers use none of these fields of a profile.
DETAIL = ("frames", "sites", "flow", "call_graph", "memory_curve")


class NewerFormat(UsageError):
    """A later release wrote the file, so it must be left as it is."""


def new_id() -> str:
    """Unique across machines, and sorted by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def new_result(spec: RunSpec, status: Status, error: str | None = None) -> Result:
    """A result that starts now and has no measurements yet."""
    return Result(
        schema_version=SCHEMA_VERSION,
        id=new_id(),
        started_at=now(),
        status=status,
        error=error,
        spec=spec,
        benchsuite_version=__version__,
    )


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", value)
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    return [_escaped(item) for item in value] if isinstance(value, list | tuple) else value


def _encoded(records: object) -> bytes:
    """Python holds a byte that is not UTF-8 as a surrogate, which JSON cannot hold. It is stored as it is printed."""
    try:
        return msgspec.json.encode(records) + b"\n"
    except UnicodeEncodeError:
        return msgspec.json.encode(_escaped(msgspec.to_builtins(records))) + b"\n"


def write(path: Path, result: Result, *, replace: bool = True) -> None:
    write_atomically(path, _encoded(masked_result(result)), replace=replace)


def set_verdict(path: Path, verdicts: Mapping[str, Verdict]) -> None:
    """Set `baseline.verdict` in a result's file, if `verdicts` has its id. A packed result or a link stays as it is.

    This edits the JSON, so that the fields of a newer release are kept.
    """
    if path.is_symlink() or not path.is_file():
        return
    try:
        result = msgspec.json.decode(path.read_bytes())
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    if isinstance(result, dict) and (verdict := verdicts.get(str(result.get("id")))) and result.get("baseline"):
        result["baseline"]["verdict"] = verdict
        write_atomically(path, _encoded(result))


def export(path: Path, records: Iterable[object]) -> None:
    write_output(path, _encoded(list(records)))


def export_one(path: Path, record: object) -> None:
    write_output(path, _encoded(record))


def _items(path: Path) -> list[Any]:
    try:
        content = packed.read_json(path)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a benchsuite result in UTF-8 JSON: {error}") from None
    return content if isinstance(content, list) else [content]


def _release(version: object) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,9}", str(version))[:3]]


def _converted(path: Path, item: Any) -> Result:
    fields = item if isinstance(item, dict) else {}
    if isinstance(version := fields.get("schema_version"), int) and version > SCHEMA_VERSION:
        raise NewerFormat(f"{path} has format {version}, from a newer benchsuite. Upgrade to read it.")
    upgrade_spec(fields.get("spec"))
    try:
        return masked_result(msgspec.convert(item, Result))
    except msgspec.ValidationError as error:
        if _release(fields.get("benchsuite_version")) > _release(__version__):
            raise NewerFormat(f"{path} is from a newer benchsuite. Upgrade to read it.") from None
        raise UsageError(f"{path} is not a benchsuite result in UTF-8 JSON: {error}") from None


def read(path: Path) -> list[Result]:
    """Read a file that contains one result, or a list of results from `--json`."""
    return [_converted(path, item) for item in _items(path)]


def read_comparisons(path: Path) -> list[Comparison]:
    """Read the `--json` file of `ab`, `compare` or `history`. Returns an empty list for any other JSON."""
    items = _items(path)
    if not all(isinstance(item, dict) and "verdict" in item for item in items):
        return []
    try:
        return [masked_comparison(msgspec.convert(item, Change if "date" in item else Comparison)) for item in items]
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a list of comparisons: {error}") from None


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Result)}


def is_result_name(name: str) -> bool:
    """Hidden files are partly written, or belong to other programs."""
    return name.endswith(".json") and not name.endswith(".trace.json") and not name.startswith(".")


def result_files(folder: Path, skipped: Callable[[str], None]) -> Iterator[str]:
    """Find the result files under a folder, packed or not, in sorted order."""
    seen = set()
    walk = os.walk(folder, onerror=lambda error: skipped(f"{error.filename}: {error.strerror}"), followlinks=True)
    for parent, folders, files in walk:
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [] if PLAN in files else sorted(name for name in folders if not name.startswith("."))
        if packed.ARCHIVE in files:
            try:
                files.extend(packed.names(Path(parent)))
            except UsageError as error:
                skipped(str(error))
        yield from (f"{parent}/{name}" for name in sorted(set(files)) if is_result_name(name))


def started(result: Result) -> datetime:
    moment = datetime.fromisoformat(result.started_at)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _are_possible(times_ms: list[float]) -> bool:
    return MIN_MS < min(times_ms) <= max(times_ms) < MAX_MS


def _check_values(result: Result) -> None:
    started(result)
    timing, memory = result.timing, vars(result.memory).values() if result.memory else ()
    if not all(abs(number or 0) < 2**63 for number in (result.spec.batch_size, *memory)):
        raise ValueError("its batch size or memory is too large")
    if (timing is None) == (result.status == "ok"):
        raise ValueError(f"its status is {result.status}, but it has {'a' if timing else 'no'} timing")
    if timing and not (timing.samples_ms and all(timing.samples_ms)):
        raise ValueError("its timing has no samples")
    if timing and not all(
        map(_are_possible, [[timing.median_ms, timing.step_ms, timing.samples_per_step or 1], *timing.samples_ms])
    ):
        raise ValueError("a step's time is zero, negative or too large")
    pairs = result.baseline.pairs if result.baseline else []
    for pair in pairs:
        if not (len(pair.a_ms) == len(pair.b_ms) > 1 and _are_possible([*pair.a_ms, *pair.b_ms])):
            raise ValueError("the times of a pair are missing, negative or too large")
        a_ms, b_ms = pair.without_faults_ms or (pair.a_ms, pair.b_ms)
        if not (
            len(a_ms) == len(b_ms) > 1 and _are_possible([*a_ms, *b_ms, *(pair.mean_ms or ()), *(pair.samples or ())])
        ):
            raise ValueError("the further values of a pair are missing, negative or too large")
        if pair.layers and len(pair.layers.self_ms) != 2:
            raise ValueError("a pair does not have the layers of two sides")
    if result.baseline and (result.baseline.benchmarks < 1 or result.baseline.threshold < 0):
        raise ValueError("its baseline has a negative threshold, or no benchmarks")
    for samples in filter(None, [result.layer_samples, *(pair.layers for pair in pairs)]):
        rows = samples.self_ms
        if not rows or not all(row and min(row) >= 0 and MIN_MS < max(row) < MAX_MS for row in rows):
            raise ValueError("its layers' times are missing, negative or too large")


def read_checked(path: Path) -> list[Result]:
    """Read results that can be compared. For any other file, raise a UsageError that names it."""
    try:
        results = read(path)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    for result in results:
        try:
            _check_values(result)
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{path} is damaged: {error}") from None
    return results


def stored_comparisons(path: Path) -> list[Comparison]:
    comparisons = read_comparisons(path)
    for one in comparisons:
        values = [one.ratio, one.layer_ratio, one.old_ms, one.new_ms, *(one.ci95 or ())]
        layer_ms = [*one.layer_times.old_ms, *one.layer_times.new_ms] if one.layer_times else []
        if any(value is not None and value <= 0 for value in values) or not all(0 <= ms < MAX_MS for ms in layer_ms):
            raise UsageError(f"{path} is damaged: a time or a ratio of {one.model} is zero, negative or too large")
    return comparisons


def each_result(path: Path, skipped: Callable[[str], None]) -> Iterator[Result]:
    """Read the results in a file or under a folder. In a folder, a damaged file is reported to `skipped`."""
    count = 0
    for file in map(Path, result_files(path, skipped)) if path.is_dir() else [path]:
        try:
            results = read_checked(file)
        except UsageError as error:
            if file == path:
                raise
            skipped(str(error))
        else:
            count += len(results)
            yield from results
    if not count:
        raise UsageError(f"{path} holds no result.")


def for_comparing(result: Result) -> Result:
    """Drop the parts of a profile that no comparison uses. They can take most of its memory."""
    unused: dict[str, Any] = dict.fromkeys(("samples", *DETAIL))
    return replace(result, profile=result.profile and replace(result.profile, **unused))
