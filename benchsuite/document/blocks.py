"""The parts of a document.

Any `str` may hold a user's text, such as a model's name or an error, so every writer escapes it. Markdown can do that
only with a code span. To keep our own words out of code spans, make them `Prose`.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

from benchsuite.document.table import Html, Table

Format = Literal["text", "markdown", "html"]


class Quoted(str):
    """A user's text within `Prose`."""


class Strong(str):
    """Our own words in bold, within `Prose`."""


class Prose(str):
    """Our own words, as in `Prose("+3 ms in ", Quoted(layer))`. As a string, it is its parts joined."""

    parts: tuple[str, ...]

    def __new__(cls, *parts: str) -> Self:
        prose = super().__new__(cls, "".join(parts))
        prose.parts = parts
        return prose


@dataclass(frozen=True)
class Paragraph:
    """`style` is a class of the page's style sheet, here and in the other blocks."""

    text: str
    style: str = ""


@dataclass(frozen=True)
class Bullets:
    lines: Sequence[str]
    style: str = ""


@dataclass(frozen=True)
class Notes:
    """Sentences that each stand alone: lines in text, paragraphs in Markdown, and a list on the page."""

    lines: Sequence[str]
    style: str = ""


@dataclass(frozen=True)
class Facts:
    """Values by their labels. A list is a value of several lines."""

    values: dict[str, str | list[str]]


@dataclass(frozen=True)
class Preformatted:
    text: str


@dataclass(frozen=True)
class Chart:
    """Only the page draws it. `data["kind"]` names a function of `report/page/parts/charts.js`."""

    data: dict[str, Any]
    title: str
    caption: str = ""


@dataclass(frozen=True)
class Folded:
    """Blocks that the reader opens by a click on `summary`. Text always shows them."""

    summary: str
    blocks: Sequence["Block"]
    is_open: bool = False


@dataclass(frozen=True)
class Section:
    """In text, an empty line parts a document's blocks, but not those of a section. A title may be empty."""

    title: str
    blocks: Sequence["Block"]
    _: KW_ONLY
    # The heading on the page, if it is not the title, and small print after it.
    page_title: str = ""
    remark: str = ""
    # A minor section has a plain line as its title in Markdown, and no panel of its own on the page.
    is_minor: bool = False


@dataclass(frozen=True)
class Only:
    """A block that only some formats show."""

    formats: Sequence[Format]
    block: "Block"


# None stands for a block that has nothing to show.
Block = Paragraph | Bullets | Notes | Facts | Preformatted | Table | Chart | Folded | Section | Only | Html | None


def explanation(text: str) -> Only:
    """Make small print for the page. The other formats leave it to the docs."""
    return Only(["html"], Paragraph(text, "muted"))
