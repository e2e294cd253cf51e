"""Attribution on a device is a pure function of a trace. These traces are made up; tests/gpu has real ones."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import eval_step, indexed
from torch import nn
from torch.autograd import DeviceType

import benchsuite
from benchsuite.profiler import timing, torch_private
from benchsuite.profiler.chrome import Timeline
from benchsuite.profiler.events import Kernel, Launch, Mark, OperatorCall, Trace
from benchsuite.profiler.kernels import device_time
from benchsuite.profiler.operators import operators_by_owner
from benchsuite.profiler.places import UNATTRIBUTED, Place

PLACES = [Place(UNATTRIBUTED, "forward", ()), Place(0, "forward", (0,)), Place(1, "backward", (0, 1))]
# The host is done by 300 and waits; the kernels run long after the layers that launched them have returned.
TRACE = Trace(
    marks=[Mark(0, 0), Mark(100, 1), Mark(200, 2), Mark(300, 0), Mark(2000, 0)],
    calls=[OperatorCall(110, 190, "aten::linear", 1), OperatorCall(120, 180, "aten::addmm", 2)],
    launches=[Launch(205, 1), Launch(250, 2)],
    kernels=[
        Kernel(400, 900, "gemm", 7, launch_id=1, operator_id=2),  # The driver's clock puts its launch too late.
        Kernel(800, 1200, "triton_fused", 8, launch_id=2, operator_id=0),
        Kernel(1500, 1550, "from nowhere", 7, launch_id=9, operator_id=0),
    ],
)


def test_kernels_are_charged_to_who_launched_them_and_overlap_is_split():
    assert device_time(TRACE, len(PLACES)) == ([50, 450, 350], 1150)


def test_operators_hold_their_kernels():
    operators = operators_by_owner([TRACE, TRACE], PLACES, on_host=False)
    (linear,), (fused,) = operators[0], operators[1]
    assert (linear.name, linear.calls, linear.kernels) == ("aten::linear", 1, ["gemm"])
    assert (linear.ms, linear.host_ms) == pytest.approx((450e-6, 80e-6))
    assert (fused.name, fused.phase, fused.ms) == ("triton_fused", "backward", pytest.approx(350e-6))


def test_the_chrome_trace_names_each_kernel_s_layer():
    events = Timeline([TRACE], PLACES, ["net", "head"]).to_chrome()["traceEvents"]
    kernels = [(event["tid"], event["args"]["layer"]) for event in events if event.get("cat") == "kernel"]
    assert kernels == [(7, "net"), (8, "head"), (7, "unattributed")]


@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 100), st.integers(0, 299)), max_size=20))
def test_shares_add_up_to_the_time_that_the_device_was_busy(runs):
    trace = Trace(marks=TRACE.marks)
    for number, (start, length, launched) in enumerate(runs):
        trace.kernels.append(Kernel(start, start + length, "k", 0, number, 0))
        trace.launches.append(Launch(launched, number))
    busy = len({instant for start, length, _ in runs for instant in range(start, start + length)})
    spent, idle = device_time(trace, len(PLACES))
    assert (sum(spent), idle) == (busy, 2000 - busy)


def raw(name, start, device=DeviceType.CPU, ids=(0, 0), annotation=False, size=0):
    values = {"name": name, "start_ns": start, "end_ns": start + 5, "device_type": device, "nbytes": size}
    values |= {"correlation_id": ids[0], "linked_correlation_id": ids[1], "device_resource_id": 7}
    values["is_user_annotation"] = annotation
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_raw_events_are_sorted_by_kind():
    trace = Trace()
    events = [
        raw("void at::native::add<float>", 50, DeviceType.CUDA, ids=(31, 4)),
        raw("Optimizer.step#SGD.step", 50, DeviceType.CUDA, annotation=True),
        raw("cudaLaunchKernel", 22, ids=(31, 4)),
        raw("aten::add", 20, ids=(4, 0)),
        raw("autograd::engine::evaluate_function: AddBackward0", 15),
        raw("benchsuite slot 3", 10),
        raw("[memory]", 21, DeviceType.CUDA, size=512),
        raw("[memory]", 21, size=8),
    ]
    torch_private.read_events(events, "cuda", trace)
    assert trace == Trace(
        [(10, 3)],
        [(20, 25, "aten::add", 4)],
        [(22, 31)],
        [(50, 55, events[0].name(), 7, 31, 4)],
        [(21, 512)],
        [(21, 8)],
    )


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_device_s_profile_adds_up_with_its_idle_time(monkeypatch):
    """A real trace of the host, to which a kernel of 1 µs is added for each matrix product."""
    read_events = torch_private.read_events

    def with_kernels(events, device_type, trace):
        read_events(events, device_type, trace)
        products = [call for call in trace.calls if call.name == "aten::addmm"]
        trace.kernels += [Kernel(call.end_ns, call.end_ns + 1000, "gemm", 7, 0, call.operator_id) for call in products]

    monkeypatch.setattr(torch_private, "read_events", with_kernels)
    monkeypatch.setattr(timing, "synchronizer", lambda _: lambda: None)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    with benchsuite.Profiler(model, device="cuda") as profiler:
        for _ in range(3):
            eval_step(model, torch.ones(2, 4))()
            profiler.step()
    profile = indexed(profiler.profile)
    assert [layer["forward_ms"] for layer in profile["layers"]] == pytest.approx([0.002, 0.001, 0, 0.001])
    assert profile["device_idle_ms"] == pytest.approx(profile["step_ms"] - 0.002)
    assert profile["1"]["host_forward_ms"] > 0
    assert not torch.autograd._profiler_enabled()
