"""`import`, on traces that torch.profiler records here, and on small ones whose answers are known."""

import gzip
import json
import random
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import Sleeper, slept
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchsuite.profiler.imported.record import import_trace
from benchsuite.results.soundness import damage_in


class Net(nn.Module):
    def __init__(self, ms):
        super().__init__()
        self.linear, self.early, self.late = nn.Linear(4, 4), Sleeper(ms, 30), Sleeper(20, 0)

    def forward(self, x):
        return checkpoint(lambda x: self.late(x).sin(), self.early(self.linear(x)), use_reentrant=False)


def record(path, ms=20, **options):
    model = Net(ms)
    optimizer, schedule = torch.optim.SGD(model.parameters()), torch.profiler.schedule(wait=0, warmup=1, active=3)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(str(path)), **options
    ) as profiler:
        for x in DataLoader([torch.ones(4)] * 4):
            with torch.profiler.record_function("augment"):
                time.sleep(0.02)
            nn.MSELoss()(model(x), x).backward()
            optimizer.step()
            profiler.step()
    return path


def adds_up(record):
    own_ms = sum(layer.self_ms or 0 for layer in record.layers)
    return damage_in(record) is None and own_ms + record.outside_ms == pytest.approx(record.step_ms)


@pytest.mark.reads_the_clock
def test_a_cpu_trace_has_layers_in_forward_backward_and_recomputation(tmp_path):
    imported = import_trace(record(tmp_path / "trace.json.gz", with_stack=True))
    profile = imported.record
    net, linear, early, late = profile.layers
    assert [layer.type for layer in profile.layers] == ["Net", "Linear", "Sleeper", "Sleeper"] and adds_up(profile)
    assert (profile.steps, imported.trains, net.calls, late.calls, net.params) == (3, True, 1, 1, None)
    assert slept(early.forward_ms, 20) and slept(early.backward_ms, 30) and slept(late.recompute_ms, 20)
    assert slept(profile.regions[0].ms, 20) and min(profile.data_ms, profile.loss_ms, profile.optimizer_ms) > 0
    assert {("aten::linear", "forward"), ("aten::mm", "backward")} <= {(op.name, op.phase) for op in linear.operators}


@pytest.mark.parametrize(("with_stack", "named"), [(True, "Sleeper_0"), (False, None)])
def test_two_traces_are_compared_and_every_command_reads_one(cli, tmp_path, with_stack, named):
    for name, ms in (("old", 20), ("new", 250)):
        text = cli("import", record(tmp_path / f"{name}.pt.json", ms, with_stack=with_stack), "--json", f"{name}.json")
    assert ("no nn.Module frames" in text) != with_stack and "aten::" in text
    cli("compare", "old.json", "new.json", "--json", "compared", expect=3)
    [found] = json.loads((tmp_path / "compared").read_text())
    assert found["verdict"] == "slower" and (not named or found["layers"][0]["path"] == named)
    for view in (
        ["--all"],
        ["--view", "operator"],
        ["--view", "type"],
        ["--advise"],
        ["--fold"],
    ):
        cli("show", "latest", *view)
    for name in ("page.html", "page.md", "table.csv"):
        cli("report", "results", "-o", name)
    cli("history")


def event(kind, name, start, length, thread=1, **details):
    return {"ph": "X", "cat": kind, "name": name, "pid": 1, "tid": thread, "ts": start, "dur": length, "args": details}


def launched(number, at, start, length, thread=1, name="gemm", stream=7):
    launch = event("cuda_runtime", "cudaLaunchKernel", at, 1, thread, correlation=number)
    return [launch, event("kernel", name, start, length, stream, correlation=number, device=0)]


def gpu_step(number, at, kernels_at):
    """The host takes 1 ms, and the device 2 ms. Backward has a thread of its own."""
    node = {"Sequence number": number}
    return [
        event("user_annotation", f"ProfilerStep#{number}", at, 1000),
        event("python_function", "nn.Module: Net_0", at + 10, 200),
        event("python_function", "nn.Module: Linear_0", at + 20, 100),
        event("cpu_op", "aten::linear", at + 30, 50, **node),
        *launched(10 * number, at + 40, kernels_at, 500),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", at + 300, 300, 2, **node),
        event("cpu_op", "aten::mm", at + 310, 50, 2),
        *launched(10 * number + 1, at + 320, kernels_at + 500, 1200, 2),
        event("cpu_op", "c10d::allreduce_", at + 400, 50, 2),
        *launched(10 * number + 2, at + 410, kernels_at + 1000, 1000, 2, "ncclDevKernel", 8),
    ]


EARLY = event("kernel", "early", 0, 3000, 7, correlation=1, device=0)
GPU_TRACE = [
    EARLY,
    *gpu_step(1, 0, 3000),
    *gpu_step(2, 1000, 5000),
    event("user_annotation", "ProfilerStep#3", 2000, 5),
]


def written(path, events):
    path.write_text(json.dumps({"traceEvents": events, "deviceProperties": [{"id": 0, "name": "A GPU"}]}))
    return path


@given(st.integers(0, 999))
def test_a_gpu_trace_in_any_order_has_the_devices_times(tmp_path, seed):
    imported = import_trace(written(tmp_path / "trace.json", random.Random(seed).sample(GPU_TRACE, len(GPU_TRACE))))
    profile, totals = imported.record, imported.totals
    linear = profile.layers[1]
    assert imported.times_ms == [2.0, 2.0] and adds_up(profile)
    assert (linear.path, linear.forward_ms, linear.backward_ms) == ("Linear_0", 0.5, 1.2)
    assert (profile.communication_ms, totals.communication_ms) == ({"all_reduce": 0.3}, 1.0)
    assert (totals.device_activities, totals.busy_ms, totals.unlaunched, totals.device_name) == (7, 7.0, 1, "A GPU")
    assert profile.unattributed_ms == 0 and "1 device activities, of 3.000 ms" in imported.warnings[-1]


def test_a_trace_of_kernels_alone_is_one_step_unless_their_number_is_given(tmp_path):
    path = written(tmp_path / "trace.json", [*launched(1, 0, 0, 4000), *launched(2, 10, 4000, 2000)])
    assert [import_trace(path, steps).times_ms for steps in (None, 3)] == [[6.0], [2.0]]
    assert import_trace(path).record.outside_operators["unattributed"][0].name == "gemm"


WHOLE = json.dumps({"traceEvents": GPU_TRACE}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WHOLE[:-300], "cut short"),
        (WHOLE[:-1], "cut short"),
        (gzip.compress(WHOLE, mtime=0)[:-30], "cut short"),
        (b"", "cut short"),
        (b"PK\x03\x04", "not a trace in UTF-8 JSON"),
        (WHOLE.decode().encode("utf-16"), "not a trace in UTF-8 JSON"),
        (b"[1, 2]", "an event is not valid"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 1}]}', "no operator"),
        (b'{"traceEvents": [3]}', "an event is not valid"),
        (b'{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "a", "ts": "1", "dur": 1}]}', "event 1 is not valid"),
        (
            b'{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "a", "ts": 1, "dur": 1e400}]}',
            "event 1 is not valid",
        ),
    ],
    ids=range(11),
)
def test_a_cut_or_foreign_file_is_refused(cli, tmp_path, content, message):
    (tmp_path / "trace.json").write_bytes(content)
    assert message in cli("import", "trace.json", expect=2) and not (tmp_path / "results").exists()


def test_the_files_name_does_not_matter_and_the_trace_is_never_replaced(cli, tmp_path):
    for name, content in (("a.json.gz", b"\xef\xbb\xbf" + WHOLE), ("b.json", gzip.compress(WHOLE))):
        (tmp_path / name).write_bytes(content)
        assert "7.000 ms in all" in cli("import", name)
    assert "which this command reads" in cli("import", "b.json", "--json", "b.json", expect=2)


def test_a_rate_that_is_not_finite_does_no_harm(tmp_path):
    copies = [event for number in range(3000) for event in launched(number, number, number, 1)]
    text = json.dumps({"traceEvents": copies}).replace('"device": 0', '"device": 0, "memory bandwidth (GB/s)": inf')
    (tmp_path / "trace.json").write_text(text)
    assert import_trace(tmp_path / "trace.json").totals.busy_ms == 3.0


def test_a_trace_s_graph_break_is_in_the_advice(cli, tmp_path):
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    (step := torch.compile(broken, backend="eager"))(x := torch.ones(4))
    with torch.profiler.profile(with_stack=True) as profiler:
        step(x)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    cli("import", "trace.json")
    assert "1 compiled function(s) that go on after a break" in cli("show", "latest", "--advise")
