"""Checks kernel attribution on traces that torch.profiler recorded on real GPUs, given as .json.gz files.

Each trace goes through the profiler's own code. The answers are compared with sums that this file makes directly from
the JSON, in another way. Targets: they agree to the nanosecond, and so does `benchsuite import`. With --large, the
first trace is also repeated to 500 MB, and importing that takes under 60 s and 2 GB. With --peers, it is repeated
to 60 MB, and importing is twice as fast as TraceLens and Holistic Trace Analysis, with a quarter of their memory.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from collections import Counter
from decimal import Decimal
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
from helpers.pairs import ROOT, conclude, interleave, verdict
from torch.autograd import DeviceType

from benchsuite.profiler.capture.torch_private.kineto import read_events
from benchsuite.profiler.imported.record import import_trace
from benchsuite.profiler.scopes import UNATTRIBUTED, Scope
from benchsuite.profiler.trace.events import Mark, Trace
from benchsuite.profiler.trace.kernels import Activity, charges, device_time, transfer_of
from benchsuite.profiler.trace.operators import outermost

WORK = ("kernel", "gpu_memcpy", "gpu_memset")
ON_DEVICE = (*WORK, "cuda_sync", "gpu_user_annotation")
# Each loads the trace, and divides the GPU's time into computing, communication and idle time, and by kernel.
PEERS = {
    "TraceLens": "from TraceLens import TreePerfAnalyzer as A; a = A.from_file(sys.argv[1])\n"
    "a.get_df_gpu_timeline(); a.get_df_kernel_launchers()",
    "HTA": "from hta.trace_analysis import TraceAnalysis as A; a = A(trace_dir=os.path.dirname(sys.argv[1]))\n"
    "a.get_temporal_breakdown(visualize=False); a.get_gpu_kernel_breakdown(visualize=False)",
}
RUNTIME = ("cuda_runtime", "cuda_driver")


def load(path):
    events = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)["traceEvents"]
    events = [event for event in events if event["ph"] == "X" and event.get("cat") != "Trace"]
    for event in events:
        event["start"], event["end"] = int(1000 * event["ts"]), int(1000 * (event["ts"] + event["dur"]))
    return events


def as_kineto_event(event):
    details, kind = event.get("args", {}), event["cat"]
    external = details.get("External id", 0)
    values = {
        "name": event["name"],
        "start_ns": event["start"],
        "end_ns": event["end"],
        "device_type": DeviceType.CUDA if kind in ON_DEVICE else DeviceType.CPU,
        "device_index": details.get("device", 0),
        "device_resource_id": event["tid"],
        "correlation_id": details.get("correlation", external),
        "linked_correlation_id": external,
        "is_user_annotation": kind.endswith("user_annotation"),
    }
    return SimpleNamespace(**{name: lambda value=value: value for name, value in values.items()})


def marks_of(spans, events):
    """Scope n is the time in which span n is the innermost span. Scope 0 is all other time."""
    edges = sorted((time, scope_id) for scope_id, span in enumerate(spans, 1) for time in span)
    marks, running = [Mark(min(event["start"] for event in events), 0)], set()
    for time, scope_id in edges:
        running ^= {scope_id}
        marks.append(Mark(time, max(running, key=lambda scope_id: spans[scope_id - 1][0], default=0)))
    return [*marks, Mark(max(event["end"] for event in events), 0)]


def union_ns(events):
    total = reached = 0
    for event in sorted(events, key=lambda event: event["start"]):
        total += max(event["end"] - max(event["start"], reached), 0)
        reached = max(reached, event["end"])
    return total


def wrong_modules(trace, charged, modules, launches):
    """Counts the kernels that are not attributed to the innermost module whose Python frame contains their launch."""

    def innermost(time):
        holding = [(start, scope_id) for scope_id, (start, end) in enumerate(modules, 1) if start <= time < end]
        return max(holding, default=(0, 0))[1]

    expected = (innermost(launches.get(charge.kernel.launch_id, -1)) for charge in charged)
    return sum(
        trace.scope_id_at(charge.launched_ns) != scope_id for charge, scope_id in zip(charged, expected, strict=True)
    )


def bound_by_overhead(trace, charged, events):
    """The share of operators with kernels that keep the GPU idle for longer than they keep it busy."""
    calls = outermost(trace.calls)
    trace.marks = marks_of([call[:2] for call in calls], events)
    scopes = [Scope(scope_id - 1 if scope_id else UNATTRIBUTED, "forward", ()) for scope_id in range(len(calls) + 1)]
    activity = Activity()
    activity.add(trace, charged)
    idle_ms = {row.owner: row.idle_ms for row in activity.by_owner(scopes, 1)}
    busy_ns = device_time(trace, charged, len(scopes))[0][1:]
    labels = [idle_ms.get(index, 0) > ns / 1e6 for index, ns in enumerate(busy_ns) if ns]
    return sum(labels) / len(labels)


def check(path):
    events = load(path)
    work = [event for event in events if event["cat"] in WORK]
    launches = {event["args"]["correlation"]: event["start"] for event in events if event["cat"] in RUNTIME}
    frames = [event for event in events if event["cat"] == "python_function"]
    modules = [(event["start"], event["end"]) for event in frames if event["name"].startswith("nn.Module:")]

    trace = Trace(marks=marks_of(modules, events))
    recorded = [as_kineto_event(event) for event in events if event["cat"] != "python_function"]
    read_events(recorded, torch.device("cuda"), trace)
    charged = charges(trace)
    spent_ns, _ = device_time(trace, charged, len(modules) + 1)
    by_kind = Counter()
    for kernel, _, share_ns in charged:
        by_kind[transfer_of(kernel.name)] += share_ns
    unlaunched = sum(charge.launched_ns is None for charge in charged)

    answers = {
        "activities": (len(charged), len(work)),
        "busy": (sum(spent_ns), union_ns(work)),
        "compute": (by_kind[None], union_ns(event for event in work if not transfer_of(event["name"]))),
        "no launch": (unlaunched, sum(event["args"]["correlation"] not in launches for event in work)),
        "wrong module": (wrong_modules(trace, charged, modules, launches), 0),
    }
    imported = import_trace(path)
    totals, profile = imported.totals, imported.record
    answers["imported"] = (
        (totals.device_activities, round(totals.busy_ms * 1e6), totals.unlaunched, totals.module_frames),
        (len(work), union_ns(work), answers["no launch"][1], len(modules)),
    )
    answers["one step"] = round(profile.step_ms, 6), round(sum(imported.times_ms) / len(imported.times_ms), 6)
    if not unlaunched:
        answers["its profile"] = round(profile.device_busy_ms * profile.steps * 1e6), union_ns(work)
    differing = {name: pair for name, pair in answers.items() if pair[0] != pair[1]}
    name = path.name.partition(".")[0]
    span_ns = max(event["end"] for event in work) - min(event["start"] for event in work)
    print(
        f"| {name} | {len(charged):,} | {sum(spent_ns) / 1e6:.3f} | {sum(spent_ns) / span_ns:.0%} "
        f"| {by_kind[None] / 1e6:.3f} | {by_kind['collective'] / 1e6:.3f} | {unlaunched} | {len(modules)} "
        f"| {bound_by_overhead(trace, charged, events):.0%} | {verdict(name, not differing)} {differing or ''}|"
    )


def write_repeated(path, large, size_bytes):
    """Each copy comes later than the last, and has ids of its own."""
    events = [event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if "ts" in event]
    span_us = max(event["ts"] + event.get("dur", 0) for event in events) - min(event["ts"] for event in events)
    with large.open("w") as file:
        file.write('{"traceEvents": [{"ph": "M", "name": "process_name", "pid": 0, "tid": 0, "args": {"name": ""}}')
        while file.tell() < size_bytes:
            for event in events:
                event["ts"] += span_us
                for name in {"correlation", "External id", "Sequence number"} & event.get("args", {}).keys():
                    event["args"][name] += 10**7
                if "id" in event:  # The arrow from a launch to its kernel.
                    event["id"] += 10**7
                file.write(f",\n{json.dumps(event)}")
        file.write("]}")


def cost_of(*command):
    """Seconds, and the peak in GB. A child of this large process would start with its peak, so GNU time starts it."""
    with tempfile.NamedTemporaryFile("r") as report:
        words = ["/usr/bin/time", "--format=%e %M", f"--output={report.name}", *command]
        subprocess.run(words, cwd=ROOT, capture_output=True, check=True)
        seconds, kilobytes = map(float, report.read().split())
    return seconds, kilobytes * 1024 / 1e9


def import_cost(large):
    with tempfile.TemporaryDirectory() as folder:
        return cost_of(sys.executable, "-m", "benchsuite", "import", large, "--results-dir", folder)


def check_large(path):
    with tempfile.TemporaryDirectory() as folder:
        write_repeated(path, large := Path(folder, "large.json"), 500e6)
        elapsed_s, peak_gb = import_cost(large)
        met = verdict("the large trace", elapsed_s < 60 and peak_gb < 2)
        print(f"{large.stat().st_size / 1e6:.0f} MB of {path.name}: {elapsed_s:.1f} s, {peak_gb:.2f} GB; {met}")


def check_peers(path, python):
    with tempfile.TemporaryDirectory() as folder:
        write_repeated(path, large := Path(folder, "large.json"), 60e6)
        sides = {name: partial(cost_of, python, "-c", f"import os, sys\n{code}", large) for name, code in PEERS.items()}
        costs = interleave(sides | {"ours": partial(import_cost, large)}, 3)
        print(f"{large.stat().st_size / 1e6:.0f} MB of {path.name}")
    medians = {name: list(map(median, zip(*each, strict=True))) for name, each in costs.items()}
    own_s, own_gb = medians["ours"]
    for name, (seconds, gb) in medians.items():
        met = verdict(name, seconds >= 2 * own_s and gb >= 4 * own_gb) if name in PEERS else ""
        print(f"| {name} | {seconds:.2f} s | {gb:.3f} GB | {seconds / own_s:.1f} | {gb / own_gb:.1f} | {met} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--peers", metavar="PYTHON", help="a Python in which both are installed")
    flags = parser.parse_args()
    if flags.peers:
        check_peers(flags.traces[0], flags.peers)
    if flags.large:
        check_large(flags.traces[0])
    print(
        "| Trace | Activities | Busy, ms | Of their span | Compute, ms | Collectives alone, ms | With no launch "
        "| Module calls | Operators bound by overhead | Sums agree |"
    )
    for path in flags.traces:
        check(path)
    conclude()


if __name__ == "__main__":
    main()
