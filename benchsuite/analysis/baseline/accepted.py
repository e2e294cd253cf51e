"""The list of runs whose regressions the user has accepted. It is a text file in the results folder."""

from collections.abc import Mapping
from pathlib import Path

from benchsuite.errors import UsageError
from benchsuite.results.store import now
from benchsuite.results.units import printable

FILE = "accepted.txt"


def read(results_dir: Path) -> set[str]:
    """The id of a run is the first word of its line."""
    try:
        text = (results_dir / FILE).read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{results_dir / FILE} is not text in UTF-8. Save it in that encoding.")
    return {word for line in text.splitlines() for word in line.split()[:1]}


def add(results_dir: Path, labels: Mapping[str, str]) -> None:
    """`labels` describes each run, by its id."""
    path = results_dir / FILE
    is_open = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")  # An editor may drop the last newline.
    lines = "".join(printable(f"{id}  {now()[:10]}  {label}") + "\n" for id, label in labels.items())
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" * is_open + lines)
