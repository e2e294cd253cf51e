"""The call graph pass: one step under cProfile."""

from benchsuite.profiler.passes.context import Context
from benchsuite.profiler.trace.cprofile import functions_of, under_cprofile


def run(context: Context) -> None:
    context.fields["call_graph"] = functions_of(under_cprofile(context.step)[0])
