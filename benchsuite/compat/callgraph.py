"""pyquickhelper's call graph: `from benchsuite.compat.callgraph import profile, profile2df, profile2graph`."""

import cProfile
import inspect
import io
import json
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from pstats import SortKey, Stats
from typing import Any

import pandas

from benchsuite.errors import UsageError
from benchsuite.profiler.query.call_tree import REFERENCE, Branch, arranged, blocks_of, is_entry
from benchsuite.profiler.trace.cprofile import functions_of
from benchsuite.results.profile import Calls, Function
from benchsuite.results.units import printable

__all__ = ["ProfileNode", "SortKey", "profile", "profile2df", "profile2graph"]

_Clean = Callable[[str], str]
_Filter = Callable[..., bool]
_Log = Callable[[str], object]
_INDENT = 4
# `filter_node_` leaves out the standard library's functions that stay within both limits.
_FEW_CALLS, _SHORT_S = 10, 1e-4


def _stats_of(calls: Calls) -> dict[str, Any]:
    return {"nc1": calls.primitive_calls, "nc2": calls.calls, "tin": calls.own_s, "tall": calls.total_s}


def _fit_to_width(name: str, width: int) -> str:
    if len(name) <= width or width < len("a...z"):
        return name.ljust(width)
    head = (width - 2) // 2
    return f"{name[:head]}...{name[head + 3 - width :]}"


class ProfileNode:
    """A function, made by `profile2graph`. Its reports include all that it calls. The root's include everything."""

    def __init__(self, function: Function, filename: str, graph: "_Graph") -> None:
        self.filename, self.line, self.func_name = filename, function.line, function.name
        self.nc1, self.nc2, self.tin, self.tall = _stats_of(function.figures).values()
        self.key = f"{filename}:{self.line}:{self.func_name}"
        self.called_by: list[ProfileNode] = []
        self.calls_to: list[ProfileNode] = []
        # For each of `calls_to`: all calls, calls that are not recursive, own seconds, and seconds with callees.
        self.calls_to_elements: list[tuple[int, int, float, float]] = []
        self._graph, self._function = graph, function

    def __repr__(self) -> str:
        return f"ProfileNode{self.filename, self.line, self.func_name, self.nc1, self.nc2, self.tin, self.tall}"

    def get_root(self) -> "ProfileNode":
        return self._graph.root

    def __iter__(self) -> Iterator["ProfileNode"]:
        """Yield this node and everything that it calls, breadth first."""
        found, seen = [self], {self.key}
        for node in found:
            yield node
            fresh = [callee for callee in node.calls_to if callee.key not in seen]
            seen.update(callee.key for callee in fresh)
            found += fresh

    @staticmethod
    def filter_node_(node: "ProfileNode", info: dict[str, Any] | None = None) -> bool:
        """A `filter_node` that leaves out few and short calls of built-in functions and of the standard library."""
        stats = info or vars(node)
        is_standard = (
            node.filename.startswith(("~", "<frozen ")) or PurePath(node.filename).stem in sys.stdlib_module_names
        )
        return not is_standard or stats["nc2"] > _FEW_CALLS or stats["tall"] > _SHORT_S

    def _details(self, branch: Branch, indent: int) -> dict[str, Any]:
        node = self._graph.nodes[branch.number]
        details = {"fct": node.func_name, "where": node.key, **_stats_of(branch.stats)}
        return (
            details | {"indent": indent, "ncalls": len(node.calls_to)} | ({"more": "+"} if branch.is_reference else {})
        )

    def _blocks(self, filter_node: _Filter | None, sort_key: SortKey) -> list[Branch]:
        nodes = self._graph.nodes
        orders: dict[str, Callable[[Branch], Any]] = {
            SortKey.LINE: lambda branch: (nodes[branch.number].filename, nodes[branch.number].line),
            SortKey.CUMULATIVE: lambda branch: -branch.stats.total_s,
            SortKey.TIME: lambda branch: -branch.stats.own_s,
        }
        if sort_key not in orders:
            raise NotImplementedError(f"Calls cannot be sorted by {sort_key!r}. Use SortKey.LINE, CUMULATIVE or TIME.")
        takes_info = filter_node is not None and "info" in inspect.signature(filter_node).parameters

        def keep(branch: Branch) -> bool:
            info = {"info": self._details(branch, 0)} if takes_info and branch.is_reference else {}
            return filter_node is None or filter_node(nodes[branch.number], **info)

        reached = {node.key for node in (nodes if self is self._graph.root else self)}
        blocks = blocks_of(self._graph.functions, start=self._function.figures.function)
        return arranged((block for block in blocks if nodes[block.number].key in reached), keep, orders[sort_key])

    def as_dict(self, filter_node: _Filter | None = None, sort_key: SortKey = SortKey.LINE) -> list[dict[str, Any]]:
        """`filter_node(node)` selects the nodes. If it has an `info` argument, that gets the row of a reference."""

        def rows(branches: list[Branch], indent: int) -> Iterator[dict[str, Any]]:
            for branch in branches:
                yield self._details(branch, indent)
                yield from rows(branch.callees, indent + 1)

        return list(rows(self._blocks(filter_node, sort_key), 0))

    def to_text(self, filter_node: _Filter | None = None, sort_key: SortKey = SortKey.LINE, fct_width: int = 60) -> str:
        rows = self.as_dict(filter_node, sort_key)
        digits = max((len(str(row["nc2"])) for row in rows), default=0)
        return "\n".join(
            printable(
                f"{' ' * _INDENT * row['indent']}{_fit_to_width(row['fct'], fct_width - _INDENT * row['indent'])}"
                f" -- {row['nc1']:>{digits + 1}}  {row['nc2']:<{digits}} -- {row['tin']:.5f} {row['tall']:.5f}"
                f" -- {row['where']} ({row['fct']}){REFERENCE * ('more' in row)}"
            )
            for row in rows
        )

    def to_json(
        self, filter_node: _Filter | None = None, sort_key: SortKey = SortKey.LINE, as_str: bool = True, **kwargs: Any
    ) -> str | dict[str, Any]:
        """`kwargs` go to `json.dumps`."""

        def entries(branches: list[Branch], indent: int) -> dict[str, Any]:
            return {
                self._graph.nodes[branch.number].key: {"details": self._details(branch, indent)}
                | ({"calls": entries(branch.callees, indent + 1)} if branch.callees else {})
                for branch in branches
            }

        content = {"profile": entries(self._blocks(filter_node, sort_key), 0)}
        return json.dumps(content, **kwargs) if as_str else content


class _Graph:
    def __init__(self, functions: list[Function], clean: _Clean) -> None:
        self.functions = functions
        files = [clean(function.file) for function in functions]
        # Keep the full paths of functions that would have the same key after cleaning.
        keys = [(file, function.line, function.name) for file, function in zip(files, functions, strict=True)]
        counts = Counter(keys)
        self.nodes = [
            ProfileNode(function, key[0] if counts[key] == 1 else function.file, self)
            for function, key in zip(functions, keys, strict=True)
        ]
        for function, node in zip(functions, self.nodes, strict=True):
            for caller in function.callers:
                node.called_by.append(self.nodes[caller.function])
                parent = self.nodes[caller.function]
                parent.calls_to.append(node)
                parent.calls_to_elements.append((caller.calls, caller.primitive_calls, caller.own_s, caller.total_s))
        self.root = max(self.nodes, key=lambda node: (is_entry(node._function), node.tall))


def _read(ps: Stats, verbose: bool, log: _Log | None) -> list[Function]:
    functions = functions_of(ps)
    for function in functions if verbose else ():
        line = f"[pstats] {function.file}:{function.line}:{function.name} {_stats_of(function.figures)}"
        (log or print)(printable(line))
    return functions


def profile2graph(
    ps: Stats, clean_text: _Clean | None = None, verbose: bool = False, fLOG: _Log | None = None
) -> tuple[ProfileNode, dict[str, ProfileNode]]:
    """Return the slowest top-level function, and a dict of all functions by `file:line:function`."""
    functions = _read(ps, verbose, fLOG)
    if not functions:
        raise UsageError("These statistics contain no calls.")
    graph = _Graph(functions, clean_text or str)
    return graph.root, {node.key: node for node in graph.nodes}


def profile2df(
    ps: Stats, as_df: bool = True, clean_text: _Clean | None = None, verbose: bool = False, fLOG: _Log | None = None
) -> pandas.DataFrame | list[dict[str, Any]]:
    """Return a row for each function, the slowest first. `cum_tin` and `cum_tall` are equal to `tin` and `tall`."""
    columns = ["fct", "file", "ncalls1", "ncalls2", "tin", "cum_tin", "tall", "cum_tall"]
    rows: list[dict[str, Any]] = []
    for function in _read(ps, verbose, fLOG):
        nc1, nc2, tin, tall = _stats_of(function.figures).values()
        file = f"{(clean_text or str)(function.file)}:{function.line}"
        rows.append(dict(zip(columns, (function.name, file, nc1, nc2, tin, tin, tall, tall), strict=True)))
    rows.sort(key=lambda row: -row["tall"])
    return pandas.DataFrame(rows, columns=columns) if as_df else rows


def _cleaner(rootrem: str | Iterable[str | tuple[str, str]] | None) -> _Clean:
    changes = [(sysconfig.get_path("purelib"), "site-packages"), (sysconfig.get_path("stdlib"), "lib")]
    for item in [rootrem] if isinstance(rootrem, str) else rootrem or ():
        if not (isinstance(item, str) or (isinstance(item, tuple) and len(item) == 2)):
            raise TypeError(f"each item of rootrem must be a string to remove or an (old, new) pair, not {item!r}")
        changes.append((item, "") if isinstance(item, str) else item)

    def clean(text: str) -> str:
        for old, new in changes:
            text = text.replace(old, new)
        return text

    return clean


def profile(
    fct: Callable[[], Any],
    sort: str | SortKey = "cumulative",
    rootrem: str | Iterable[str | tuple[str, str]] | None = None,
    as_df: bool = False,
    return_results: bool | str | None = False,
    *more: bool,
    pyinst_format: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run `fct()` under cProfile. Return its result (if requested), the Stats, and a text or DataFrame report.

    `kwargs` go to `cProfile.Profile`. By position, `pyinst_format` may come before `return_results`.
    """
    if more or isinstance(return_results, str):
        pyinst_format, return_results = str(return_results or "") or None, any(more)
    if pyinst_format is not None:
        raise NotImplementedError("pyinst_format is not supported. Leave it out, or call pyinstrument yourself.")
    clean = _cleaner(rootrem)
    if sort not in Stats().get_sort_arg_defs() and not isinstance(sort, int):
        raise UsageError(f"{sort!r} is not a sort key. The choices are: {', '.join(Stats.sort_arg_dict_default)}.")
    profiler = cProfile.Profile(**kwargs)
    value = profiler.runcall(fct)
    stats = Stats(profiler).sort_stats(sort)
    report: str | pandas.DataFrame
    if as_df:
        frame = pandas.DataFrame(profile2df(stats, clean_text=clean))
        names = [f"{PurePath(file).name}-{name}" for file, name in zip(frame["file"], frame["fct"], strict=True)]
        frame = frame.assign(namefct=names).groupby(["namefct", "file", "fct"], as_index=False).sum()
        report = frame.sort_values("cum_tall", ascending=False, ignore_index=True)
    else:
        printer = Stats(stream=(text := io.StringIO()))
        printer.add(stats).sort_stats(sort).print_stats()
        report = clean(text.getvalue())
    return (value, stats, report) if return_results else (stats, report)
