"""Profile views: queries, --advise and --call-graph. Checks their flags before a run, and writes their output."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchsuite.cli.flags.paths import destination
from benchsuite.cli.output.comparisons import warn
from benchsuite.document.text import wants_color
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.profiler.advice import Advice
from benchsuite.profiler.finished import Profile
from benchsuite.profiler.query.call_tree import CallGraph
from benchsuite.profiler.query.options import Query, pattern
from benchsuite.profiler.query.table import Table
from benchsuite.profiler.render.exports import Exportable, format_of
from benchsuite.report.stored import profile_of
from benchsuite.results.atomic import write_output
from benchsuite.results.result import Result
from benchsuite.results.units import printable
from benchsuite.settings.table import Settings
from benchsuite.sweep import packing
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.planning import fields_of

_BINARY = ("pprof", "prof")


@dataclass(frozen=True)
class Views:
    requested: dict[type[Exportable], Callable[[Profile], Exportable]]
    query: Query | None
    output: Path | None
    format: str

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        options = {name: value for name, value in fields_of(Query, settings).items() if value is not False}
        output = destination(settings.get("output"), "--output")
        requested: dict[type[Exportable], Callable[[Profile], Exportable]] = {}
        min_ms = options.pop("min_ms") if settings.get("call_graph") and set(options) == {"min_ms"} else None
        others = settings.get("advise") or settings.get("call_graph")
        if options or (not others and (output or settings.get("format"))):
            requested[Table] = lambda profile: profile.query(**options)
        if settings.get("advise"):
            requested[Advice] = Profile.advise
        if settings.get("call_graph"):
            requested[CallGraph] = lambda profile: profile.call_graph(min_ms=min_ms)
        if not requested:
            return None
        format = format_of(output, settings.get("format"), next(iter(requested))._FORMATS)
        if format != "text" and len(requested) > 1:
            raise UsageError(f"Only one of a query, --advise and --call-graph can be written as {format} at a time.")
        if (format == "prof" and min_ms is not None) or (format in ("trace", "pprof") and "columns" in options):
            flag = "--min-ms" if format == "prof" else "--columns"
            raise UsageError(f"{flag} does not apply to the format {format}.")
        if format in _BINARY and not output:
            raise UsageError(f"{format} is a binary format. Name a file with --output.")
        return cls(requested, Query(**options) if Table in requested else None, output, format)

    def check_count(self, results: int) -> None:
        if results > 1 and self.format == "prof":
            raise UsageError(f"A .prof file holds one run, but there are {results}.")

    def check_before(self, steps: int | None, *, wait: bool) -> None:
        """Check the flags now, so that a long sweep does not fail at its end."""
        if not wait and (self.output or list(self.requested) != [CallGraph]):
            raise UsageError(
                "Queries and --advise need the results, so they cannot go with --no-wait."
                " Run with --profile, --stacks or --flow, and use `benchsuite show` later."
            )
        if self.format != "text" and not self.output:
            raise UsageError("A run prints its report, so --format needs a file. Name one with --output.")
        for option, regex in self.query.regexes.items() if self.query else ():
            pattern(option, regex)
        if self.query and steps and (self.query.step or 0) > steps:
            raise UsageError(f"--only-step {self.query.step} is greater than --steps {steps}.")

    def write_after_run(self, folder: SweepFolder) -> int:
        """Write the views of a finished run. An error is returned as an exit status, so it cannot hide a regression."""
        results = {index: result for index, result in folder.results().items() if result.status == "ok"}
        for index, result in results.items():
            if result.profile and result.profile.call_graph:
                profile_of(result).call_graph().write(folder.prof_path(index))
                print(printable(f"cProfile: {folder.prof_path(index)}"))
        print()
        try:
            if results:
                self.write(list(results.values()), several=len(folder.plan.entries) > 1)
        except BenchsuiteError as error:
            warn(f"benchsuite: {error} The results are stored: use `benchsuite show`.")
            return error.exit_status
        return 0

    def _views_of(self, results: Sequence[Result]) -> dict[str, list[Exportable]]:
        """If there are several results, one that lacks the data for a view is reported and left out."""
        views: dict[str, list[Exportable]] = {}
        for result in results:
            label = f"{result.spec.label} ({result.id})" if result.spec.label in views else result.spec.label
            try:
                profile = profile_of(result)
                views[label] = [make(profile) for make in self.requested.values()]
            except UsageError as error:
                cause = (
                    f"{error} {packing.NOTE}" if result.profile and packing.NOTE in result.profile.notes else str(error)
                )
                if len(results) == 1:
                    raise UsageError(cause) from None
                warn(f"Left out {label}: {cause.removeprefix(result.spec.label).strip()}")
        if not views:
            raise BenchsuiteError("No result has the profile data for this view.")
        return views

    def _encoded(self, views: dict[str, list[Exportable]], *, several: bool) -> bytes:
        each = {label: view for label, (view,) in views.items()}
        tables = {label: view for label, view in each.items() if isinstance(view, Table)}
        if several and not tables:
            entries = [{"benchmark": label, **view._data()} for label, view in each.items()]
            return f"{json.dumps(entries)}\n".encode()
        whole = Table._joined(tables) if several else next(iter(each.values()))
        for note in whole.notes if isinstance(whole, Table) else ():
            warn(note)
        return whole._encoded(self.format)

    def write(self, results: Sequence[Result], *, several: bool) -> None:
        """With `several`, each row names its benchmark, even if only one result has the data."""
        self.check_count(len(results))
        views = self._views_of(results)
        if self.format == "text":
            color = self.output is None and wants_color(sys.stdout)
            texts = {label: "\n\n".join(part.text(color=color) for part in parts) for label, parts in views.items()}
            content = "\n".join(f"{printable(label)}\n{text}\n" for label, text in texts.items())
            if self.output:
                write_output(self.output, content.encode())
            else:
                print(content, end="")
        elif self.output:
            write_output(self.output, self._encoded(views, several=several))
        else:
            print(self._encoded(views, several=several).decode(), end="")
