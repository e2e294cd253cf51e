"""TensorFlow's tfprof: `from benchsuite.compat import tfprof`. A module is the graph, and a profile is `run_meta`."""

from benchsuite.compat.tfprof._api import Profiler, advise, profile, write_op_log
from benchsuite.compat.tfprof._options import ProfileOptionBuilder
from benchsuite.compat.tfprof._records import AdviceProto, GraphNodeProto, MultiGraphNodeProto, OpLogProto

__all__ = [
    "AdviceProto",
    "GraphNodeProto",
    "MultiGraphNodeProto",
    "OpLogProto",
    "ProfileOptionBuilder",
    "Profiler",
    "advise",
    "profile",
    "write_op_log",
]
