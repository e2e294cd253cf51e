"""One document in each format, and users' text in each kind of block."""

import subprocess
import sys
from html.parser import HTMLParser

import pytest
from commands import ROOT
from markdown_it import MarkdownIt

from benchsuite.document.blocks import (
    Bullets,
    Chart,
    Facts,
    Folded,
    Notes,
    Only,
    Paragraph,
    Preformatted,
    Prose,
    Quoted,
    Section,
    Strong,
)
from benchsuite.document.html import as_html, element, standalone_table
from benchsuite.document.markdown import as_markdown
from benchsuite.document.table import EMPTY, Cell, Table, decimal, words
from benchsuite.document.text import as_text

HOSTILE = "</script><img src=x> \"' &lt; `|` [a](b) \x1b[2J"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")
TIMES = Table.of(
    [
        {"Layer": words("conv"), "ms": decimal(1234.5), "Unmeasured": EMPTY},
        {"Layer": words("fc"), "ms": decimal(None), "Unmeasured": EMPTY},
    ]
)
SECTION = Section(
    Prose("Layers"),
    [
        Facts({Prose("Causes"): ["one", "two"]}),
        TIMES,
        Bullets([Prose(Strong("slower"), " in ", Quoted("fc"))]),
        Chart({"kind": "samples"}, "Steps"),
        Only(["markdown"], Paragraph(Prose("For a pull request."))),
        None,
    ],
)


def test_text():
    assert as_text(SECTION, None, Notes([]), Paragraph("End")).splitlines() == [
        "Layers",
        "Causes:       one",
        "              two",
        "Layer           ms",
        "-------  ---------",
        "conv     1,234.500",
        "fc               -",
        "  slower in fc",
        "",
        "End",
    ]


def test_markdown():
    assert as_markdown(Prose("Report"), SECTION).split("\n\n") == [
        "# Report",
        "## Layers",
        "- Causes: `one`; `two`",
        "| Layer | ms |\n| --- | --- |\n| `conv` | 1,234.500 |\n| `fc` | - |",
        "- **slower** in `fc`",
        "For a pull request.\n",
    ]


def test_html():
    page = as_html(SECTION)
    assert page.startswith('<section><h2>Layers</h2><dl class="facts"><dt>Causes</dt><dd>one<br>two</dd></dl>')
    assert '<tr><th scope="row">conv</th><td class="n" data-key="1234.5">1,234.500</td></tr>' in page
    assert '<figure data-chart="samples"' in page and "pull request" not in page


def test_wide_and_combining_characters_keep_the_columns_in_line():
    table = Table.of(({"A": words(name), "B": words("x")} for name in ("中文", "e\u0301")), compact=True)
    assert as_text(table).splitlines() == ["A     B", "----  -", "中文  x", "e\u0301     x"]


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.texts += [value for _, value in attributes]

    def handle_data(self, data):
        self.texts.append(data)


BLOCKS = {
    "paragraph": Paragraph,
    "prose": lambda text: Paragraph(Prose(Prose(Quoted(text)))),
    "formatted prose": lambda text: Paragraph(f"{Prose(Quoted(text))}"),
    "bullets": lambda text: Bullets([text]),
    "notes": lambda text: Notes([text]),
    "facts": lambda text: Facts({text: [text, text]}),
    "preformatted": Preformatted,
    "section": lambda text: Section(text, [], remark=text),
    "folded": lambda text: Folded("More", [Paragraph(text)]),
    "table": lambda text: Table.of([{"A": words(text), "B": Cell(text, hint=text)}]).named(text, has_filter=True),
}


@pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)
def test_a_user_s_text_stays_text(make):
    block = make(HOSTILE)
    assert SHOWN in as_text(block) and "\x1b" not in as_text(block)
    page = Parsed(as_html(block))
    assert page.tags == Parsed(as_html(make("plain"))).tags and SHOWN in map(str.strip, page.texts)
    markdown = as_markdown(Prose("Report"), block)
    rendered = Parsed(MarkdownIt("gfm-like", {"linkify": False}).render(markdown))
    assert not {"img", "a"} & set(rendered.tags) and SHOWN in map(str.strip, rendered.texts) and "\x1b" not in markdown


def test_a_user_s_text_stays_text_in_a_chart_an_attribute_and_a_notebook():
    chart = Parsed(as_html(Chart({"kind": "samples", "names": [HOSTILE]}, HOSTILE)))
    assert chart.tags == ["figure", "script", "div"] and SHOWN in chart.texts
    assert Parsed(as_html(element("a", href=HOSTILE))).texts == [SHOWN]
    assert Parsed(as_html(standalone_table(Table.of_rows([HOSTILE], [[HOSTILE]]), HOSTILE))).texts.count(SHOWN) == 3


def test_it_needs_only_the_standard_library():
    code = "import benchsuite.document.html, benchsuite.document.markdown, benchsuite.document.text"
    subprocess.run([sys.executable, "-E", "-S", "-c", code], cwd=ROOT, check=True)
