"""Results as files: one JSON file per run."""

import re
import secrets
from collections.abc import Iterable, Mapping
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
from benchsuite.results.spec import RunSpec

_SURROGATE = re.compile("[\ud800-\udfff]")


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
