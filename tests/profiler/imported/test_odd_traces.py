"""Traces with wrong time stamps, of other devices and of older versions, and all that a trace can hold."""

import json
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, profiled, train_step
from torch import nn

from benchsuite.errors import UsageError
from benchsuite.profiler.imported import parsing
from benchsuite.profiler.imported.record import import_trace
from benchsuite.results.soundness import damage_in
from benchsuite.sweep.imported_traces import of_file, of_folder

BASE = 1_700_000_000_000_000


def event(kind, name, start, length, thread=1, **details):
    return {"ph": "X", "cat": kind, "name": name, "pid": 1, "tid": thread, "ts": start, "dur": length, "args": details}


def steps(count=3, runtime="cuda_runtime", change=lambda step, layer, kernel: None):
    """Steps of 10 ms, in which three layers each launch a kernel, of 1, 2 and 3 ms."""
    events = []
    for step in range(count):
        now = BASE + 10_000 * step
        events += [event("user_annotation", f"ProfilerStep#{step}", now, 10_000)]
        events += [event("python_function", "nn.Module: Net_0", now + 10, 400)]
        for layer, start in enumerate([500, 1500, 3500]):
            at, number = now + 20 + 100 * layer, 100 + 10 * step + layer
            kernel = event("kernel", "gemm", now + start, 1000 * (layer + 1), 7, correlation=number, stream=7)
            change(step, layer, kernel)
            events += [
                event("python_function", f"nn.Module: Linear_{layer}", at, 90),
                event("cpu_op", "aten::mm", at + 5, 80),
            ]
            events += [event(runtime, "launch", at + 10, 10, correlation=number), kernel]
    return events


def imported(tmp_path, content):
    (file := tmp_path / "trace.json").write_text(
        content if isinstance(content, str) else json.dumps({"traceEvents": content})
    )
    result = of_file(file, "trace", None, 4)
    assert "contradiction" not in result.warning_codes and damage_in(result.profile) is None
    assert result.profile.step_ms == pytest.approx(result.timing.step_ms)
    return result


def times(result):
    return [round(ms, 3) for ms in (result.timing.step_ms, *(layer.forward_ms for layer in result.profile.layers[1:]))]


def test_a_kernel_with_a_wrong_time_stamp_or_duration(tmp_path):
    lost = imported(tmp_path, steps(change=lambda *at: at[:2] == (1, 0) and at[2].update(ts=0, dur=0)))
    assert times(lost) == [10, 0.667, 2, 3] and "1 kernel(s) have an impossible time stamp" in lost.warnings[-1]
    long = imported(tmp_path, steps(change=lambda _, layer, kernel: layer == 0 and kernel.update(dur=6000)))
    assert times(long) == [10, 1, 2, 3] and "3 kernel(s) have an impossible duration" in long.warnings[-1]


def test_another_kind_of_device_and_the_paths_of_windows(tmp_path):
    frame = r'{"ph": "X", "cat": "python_function", "name": "torch\utils\optim\nn.py(9): step", "ts": 1, "dur": 1},'
    text = json.dumps({"traceEvents": steps(runtime="xpu_runtime")}).replace("[", "[" + frame, 1)
    result = imported(tmp_path, text)
    assert (result.spec.device, times(result)) == ("xpu", [10, 1, 2, 3])


def test_the_traces_of_torch_1(tmp_path):
    rows = [("aten::mm", 0, 1000, 5), ("MmBackward", 1200, 2100, 5), ("aten::mm", 1250, 2000, -1)]
    old = imported(tmp_path, [event("Operator", *row[:3], **{"Sequence number": row[3]}) for row in rows])
    operators = old.profile.outside_operators["unattributed"]
    assert (old.spec.test, {each.phase: each.ms for each in operators}) == ("train", {"forward": 1, "backward": 2})
    bare = [{"name": "aten::mul", "ph": "X", "ts": 1000 * at, "dur": 1000, "pid": "CPU functions"} for at in range(5)]
    assert imported(tmp_path, json.dumps(bare)).timing.step_ms == 5


def test_ranges_before_the_first_operator_and_after_the_last_are_in_the_step(tmp_path):
    events = [event("user_annotation", "read", 0, 50_000), event("cpu_op", "aten::mm", 50_000, 0)]
    result = imported(tmp_path, [*events, event("user_annotation", "write", 50_000, 50_000)])
    assert (result.timing.step_ms, [region.ms for region in result.profile.regions]) == (100, [50, 50])


def test_a_closure_is_not_the_optimizer(tmp_path):
    events = [event("user_annotation", "Optimizer.step#SGD.step", 0, 24_000), event("cpu_op", "aten::mm", 10, 20_000)]
    events += [event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 21_000, 2000)]
    assert imported(tmp_path, events).profile.optimizer_ms == 1


def test_earlier_kernels_are_left_out_and_communication_has_a_row_and_its_overlap(tmp_path):
    events = [*steps(1), event("kernel", "old", BASE - 5000, 5200, 7, correlation=1, stream=7)]
    events += [
        event("cpu_op", "c10d::allreduce_", BASE + 420, 50),
        event("cuda_runtime", "launch", BASE + 430, 10, correlation=900),
    ]
    result = imported(
        tmp_path, [*events, event("kernel", "ncclDevKernel_Generic", BASE + 5500, 3000, 8, correlation=900, stream=8)]
    )
    profile = result.profile
    assert (times(result), profile.communication_ms, profile.unattributed_ms) == ([9.8, 1, 2, 3], {"all_reduce": 2}, 0)
    assert (result.imported.communication_ms, profile.idle_ms_by_cause) == (
        3,
        pytest.approx({"data": 0, "synchronization": 0, "host": 1.5, "device": 0.3}),
    )


def test_flops_and_memory_are_those_of_a_live_profile(tmp_path):
    def attend(model, x):
        heads = model.rest(x).flatten(2).unsqueeze(1)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)

    rest = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1, groups=2), nn.ConvTranspose2d(8, 4, 2, 2), nn.Linear(16, 4))
    model = Fn(attend, rest=rest)
    step = train_step(model, torch.ones(2, 4, 16, 16))
    live = profiled(model, step)["layers"]
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=2),
        on_trace_ready=lambda done: done.export_chrome_trace(str(tmp_path / "trace.json")),
        with_stack=True,
        record_shapes=True,
        profile_memory=True,
    ) as profiler:
        for _ in range(3):
            step()
            profiler.step()
    found = import_trace(tmp_path / "trace.json")
    for name in ("forward_flops", "backward_flops", "allocated_bytes", "peak_bytes"):
        assert [getattr(layer, name) for layer in found.record.layers] == [layer[name] for layer in live]
    counted = (each.flops or 0 for layer in found.record.layers for each in layer.operators)
    assert found.totals.step_flops == sum(counted) == live[0]["forward_flops"] + live[0]["backward_flops"]


@given(st.integers(1, 400), st.sampled_from([None, 1]), st.sampled_from(["a}, {b", "é\\", '"]']))
def test_any_size_of_piece_gives_the_same_events(tmp_path_factory, size, indent, name):
    events = [*steps(1), event("user_annotation", name, BASE, 1.001, nested=[{"a": 1}, {"b": True}])]
    content = {"before": [{}, {}], "traceEvents": events, "after": [{"id": 0}, {"id": 1}]}
    (file := tmp_path_factory.mktemp("trace") / "a.json").write_text(
        json.dumps(content, indent=indent, ensure_ascii=False)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "PIECE_BYTES", size)
        with parsing.opened(file) as opened:
            read = [(each.name, parsing.nanoseconds(each.dur)) for group in opened.events() for each in group]
    assert (
        read == [(each["name"], round(1000 * each["dur"])) for each in events]
        and opened.facts["after"] == content["after"]
    )


def test_many_steps_take_linear_time_and_deep_nesting_is_refused(tmp_path):
    def seconds(count):
        (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": steps(count)}))
        started = time.process_time()
        import_trace(tmp_path / "trace.json")
        return time.process_time() - started

    assert seconds(3000) < 40 * seconds(300)
    with pytest.raises(UsageError, match="nested too deeply"):
        imported(tmp_path, '{"traceEvents": [' + "[" * 100_000 + "]" * 100_000 + "]}")


def test_other_json_files_beside_the_ranks_traces_are_left_out(tmp_path):
    (tmp_path / "metrics.json").write_text('{"loss": NaN}\n{"loss": 1}\n')
    for rank in range(2):
        content = {"traceEvents": steps(), "distributedInfo": {"rank": rank, "world_size": 2}}
        (tmp_path / f"{rank}.json").write_text(json.dumps(content))
    assert len(of_folder(tmp_path, "job", None, None).distributed.ranks) == 2


@pytest.mark.parametrize("first_ms", [0, 9])
def test_a_trace_without_marks_has_the_pause_of_each_step(tmp_path, first_ms):
    work = [event("cpu_op", "aten::mm", BASE + 1000 * (first_ms + 10 * step), 1000) for step in range(4)]
    (path := tmp_path / "t.json").write_text(json.dumps([*work, event("Trace", "PyTorch Profiler (0)", BASE, 40_000)]))
    assert import_trace(path, 4).times_ms == [10] and import_trace(path).times_ms == [40]


def test_the_folder_of_one_process_with_an_lstm_and_no_schedule(tmp_path):
    model, x = nn.LSTM(16, 32), torch.ones(10, 4, 16)
    handler, wanted = torch.profiler.tensorboard_trace_handler(tmp_path, use_gzip=True), {"profile_memory": True}
    with torch.profiler.profile(on_trace_ready=handler, with_stack=True, record_shapes=True, **wanted), torch.no_grad():
        for _ in range(3):
            model(x)
    [root] = of_folder(tmp_path, "lstm", 3, None).profile.layers
    assert root.forward_flops == 2 * 40 * 128 * (16 + 32) and root.peak_bytes >= 4 * 40 * 32


def test_a_closure_that_the_trace_s_end_cuts_off_is_not_the_optimizer(tmp_path):
    events = [
        event("user_annotation", "Optimizer.step#SGD.step", BASE, 10_000),
        event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", BASE + 8000, 1000),
        event("user_annotation", "Optimizer.step#SGD.step", BASE + 10_000, 8000),
        event("cpu_op", "aten::mm", BASE + 10_000, 8000),
    ]
    (path := tmp_path / "t.json").write_text(json.dumps(events))
    assert import_trace(path).record.optimizer_ms == 1
