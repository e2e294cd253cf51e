"""Parses the JSON of a Chrome trace in pieces, so that a large file takes little memory."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import msgspec

from benchsuite.errors import UsageError

PIECE_BYTES = 2**20
# Of one event, and of what comes before or after all events.
MAX_PART_BYTES = 2**26
_START = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,(?=\s*\{)")
_SEPARATOR = re.compile(r"[\s,]*")
_NOT_FINITE = re.compile(r": ?-?(?:inf|Infinity|nan|NaN)(?=[,\s}])")
_BACKSLASH = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})|\\')
_ABSENT = msgspec.Raw()


class Details(msgspec.Struct, gc=False):
    """Those `args` of an event that a profile needs."""

    operator_id: Any = msgspec.field(default=0, name="External id")
    old_operator_id: Any = msgspec.field(default=0, name="external id")
    correlation: Any = None
    device: Any = 0
    stream: Any = None
    node: Any = msgspec.field(default=-1, name="Sequence number")
    shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")
    size_bytes: Any = msgspec.field(default=0, name="Bytes")
    device_type: Any = msgspec.field(default=0, name="Device Type")
    device_index: Any = msgspec.field(default=0, name="Device Id")


class Event(msgspec.Struct, gc=False):
    """The times stay text, because a float would lose their nanoseconds."""

    ph: Any = None
    cat: Any = None
    name: Any = None
    pid: Any = None
    tid: Any = None
    ts: msgspec.Raw = _ABSENT
    dur: msgspec.Raw = _ABSENT
    args: Details | None = None


_decode = msgspec.json.Decoder(list[Event]).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_decode_one = json.JSONDecoder(strict=False, parse_float=Decimal).raw_decode


def nanoseconds(microseconds: msgspec.Raw) -> int:
    text = bytes(microseconds)
    whole, _, fraction = text.partition(b".")
    if whole.isdigit() and (not fraction or fraction.isdigit()):
        return int(whole + (fraction + b"000")[:3])
    return int(1000 * min(max(Decimal(text.decode()), Decimal("-1e30")), Decimal("1e30")))


def _repaired(content: bytes) -> str:
    """Kineto writes `inf` as a rate, names that are not UTF-8, and the backslashes of Windows paths as they are."""
    text = _NOT_FINITE.sub(":0", content.decode(errors="replace"))
    return _BACKSLASH.sub(lambda found: found[0] if found[1] else "\\\\", text)


class TraceFile:
    """`facts` has the values beside the events. It has those after them only once `events` has ended."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, content = file, b""
        while not (start := _START.search(content)) and len(content) < MAX_PART_BYTES:
            if not (piece := file.read(PIECE_BYTES)):
                break
            content += piece
        self.has_events = start is not None
        self._head, self._rest = (content[: start.end()], content[start.end() :]) if start else (content, b"")
        self.is_list = self._head.strip() == b"["
        self.facts = {} if self.is_list else self._facts(_repaired(self._head) + ("]}" if start else ""))

    def _facts(self, text: str) -> dict[str, Any]:
        facts = json.loads(text, strict=False)
        return facts if isinstance(facts, dict) else {}

    def events(self) -> Iterator[list[Event]]:
        """Yield the events in groups."""
        content, is_last = self._rest, False
        while self.has_events and not is_last:
            is_last = not (piece := self._file.read(PIECE_BYTES))
            content += piece
            ends = [found.end() for found in _BETWEEN_EVENTS.finditer(content, max(len(content) - 2**16, 0))]
            end = len(content) if is_last else ends[-1] if ends else content.rfind(b",") + 1
            with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                if ends and not is_last:
                    events = _decode(b"[" + content[: end - 1] + b"]")
                    content = content[end:]
                    yield events
                    continue
            events, rest = self._one_by_one(_repaired(content[:end]), is_last=is_last)
            content = rest.encode() + content[end:]
            yield events
            if rest.startswith("]"):
                if not self.is_list:
                    self.facts = self._facts(_repaired(self._head + content + self._file.read(MAX_PART_BYTES)))
                return

    def _one_by_one(self, text: str, *, is_last: bool) -> tuple[list[Event], str]:
        """The slow way, for the end of the events and for text that needed repair. Also returns what is left."""
        items, at = [], 0
        while (at := _end_of_separator(text, at)) < len(text) and text[at] != "]":
            try:
                item, at = _decode_one(text, at)
            except json.JSONDecodeError as error:
                is_unfinished = error.msg.startswith("Unterminated") or error.pos >= len(text.rstrip()) - len("false")
                if not is_unfinished or len(text) - at > MAX_PART_BYTES:
                    raise
                break
            items.append(item)
        # A list of events need not end with its bracket.
        if is_last and not (text[at:].startswith("]") or (self.is_list and at == len(text))):
            raise EOFError
        return _decode(_encode(items)), text[at:]


def _end_of_separator(text: str, at: int) -> int:
    found = _SEPARATOR.match(text, at)
    return found.end() if found else at


@contextmanager
def opened(path: Path) -> Iterator[TraceFile]:
    """By its content, because a browser may unpack a file and keep its name."""
    with path.open("rb") as file:
        start = file.read(3)
        file.seek(3 if start == b"\xef\xbb\xbf" else 0)
        try:
            yield TraceFile(gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file)
        except (EOFError, json.JSONDecodeError, zlib.error, gzip.BadGzipFile) as error:
            is_at_end = isinstance(error, json.JSONDecodeError) and (
                error.msg.startswith("Unterminated") or error.pos >= len(error.doc.rstrip())
            )
            if isinstance(error, EOFError) or is_at_end:
                raise UsageError(
                    f"{path} is cut short. The profiler may have been stopped while it wrote it."
                ) from None
            raise UsageError(f"{path} is not a trace in UTF-8 JSON: {getattr(error, 'msg', error)}") from None
        except RecursionError:
            raise UsageError(f"{path} is not a trace from torch.profiler: its values are nested too deeply.") from None
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            raise UsageError(f"{path} is not a trace from torch.profiler: an event is not valid: {error}") from None
