"""Results as files: one JSON file per run."""

import secrets
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from benchsuite import __version__
from benchsuite.errors import UsageError
from benchsuite.results.atomic import write_atomically, write_output
from benchsuite.results.comparison import Change, Comparison
from benchsuite.results.result import SCHEMA_VERSION, Result, Status
from benchsuite.results.spec import RunSpec

MAX_FILE_BYTES = 2**30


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


def write(path: Path, result: Result, *, replace: bool = True) -> None:
    write_atomically(path, msgspec.json.encode(result) + b"\n", replace=replace)


def export(path: Path, records: Iterable[object]) -> None:
    write_output(path, msgspec.json.encode(list(records)) + b"\n")


def _items(path: Path) -> list[Any]:
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is not a result file: there is no such file, or it is over 1 GiB.")
    try:
        content = msgspec.json.decode(path.read_text(encoding="utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not a benchsuite result in UTF-8 JSON: {error}") from None
    return content if isinstance(content, list) else [content]


def read(path: Path) -> list[Result]:
    """Read a file that contains one result, or a list of results from `--json`."""
    items = _items(path)
    for item in items:
        version = item.get("schema_version") if isinstance(item, dict) else None
        if isinstance(version, int) and version > SCHEMA_VERSION:
            raise UsageError(f"{path} has format {version}, from a newer benchsuite. Upgrade to read it.")
    try:
        return [msgspec.convert(item, Result) for item in items]
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a benchsuite result in UTF-8 JSON: {error}") from None


def read_comparisons(path: Path) -> list[Comparison]:
    """Read the `--json` file of `ab`, `compare` or `history`. Returns an empty list for any other JSON."""
    items = _items(path)
    if not all(isinstance(item, dict) and "verdict" in item for item in items):
        return []
    try:
        return [msgspec.convert(item, Change if "date" in item else Comparison) for item in items]
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a list of comparisons: {error}") from None


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Result)}
