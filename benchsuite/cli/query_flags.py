"""The flags with which `show` and `run` question a profile."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

from benchsuite.cli import parsing
from benchsuite.cli.parsing import one_of, whole
from benchsuite.profiler.exports import SUFFIXES
from benchsuite.profiler.query.options import View

FORMATS = tuple(dict.fromkeys(SUFFIXES.values()))


def add_query_flags(add: Callable[..., object]) -> None:
    add("--view", type=one_of(get_args(View)), help=f"rows by {', '.join(get_args(View))} (default: tree)")
    add("--within", metavar="REGEX", help="only the work of these layers and of those inside them")
    add("--type", metavar="REGEX", help="only the work of layers of these types")
    add("--name", metavar="REGEX", help="only the rows whose whole name matches")
    add("--hide", metavar="REGEX", help="not these rows")
    add("--depth", type=whole(0, 10**6), metavar="N", help="only so far down; the model is 0")
    for figure, what in (("ms", "time"), ("bytes", "peak memory"), ("flops", "FLOPs"), ("params", "parameters")):
        parse = parsing.amount(scaled=figure != "ms")
        add(f"--min-{figure}", type=parse, metavar="N", help=f"only rows with at least this much {what}")
    add("--order-by", metavar="COLUMN", help="figures from the largest, and text from A")
    add("--top", type=whole(1, 10**9), metavar="N", help="only the first rows in that order")
    add("--columns", type=parsing.several(str), metavar="A,B", help="which to show; a wrong one lists them all")
    add("--only-step", dest="step", type=whole(1, 10**6), metavar="N", help="one profiled step, in place of the mean")
    add("--fold", action="store_true", help="one row for each run of repeated blocks")
    add("--advise", action="store_true", help="findings, with what each could save and how to test it")
    add("--call-graph", action="store_true", help="the step's Python calls under cProfile, as a tree")
    add("-o", "--output", metavar="FILE", help="write it here: .txt, .json, .csv, .html, .trace.json, .pb.gz or .prof")
    add("--format", type=one_of(FORMATS), help=f"{', '.join(FORMATS)} (default: by the file's suffix, or text)")


def passes_for(settings: Mapping[str, Any]) -> dict[str, bool]:
    """The further passes that a run needs to answer."""
    view, advise = settings.get("view"), settings.get("advise")
    needs = {
        "profile": advise or view == "operator",
        "stacks": advise or view in ("operator", "line", "stack"),
        "flow": view == "flow",
    }
    return {name: True for name, needed in needs.items() if needed}
