"""Attribution of device time, tested on synthetic traces that imitate real ones."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import DeviceType

from benchsuite.profiler.capture.torch_private import kineto
from benchsuite.profiler.render.chrome import Timeline
from benchsuite.profiler.scopes import UNATTRIBUTED, Scope
from benchsuite.profiler.trace.events import Kernel, Launch, Mark, OperatorCall, Trace
from benchsuite.profiler.trace.kernels import Activity, charges, device_time, transfer_of
from benchsuite.profiler.trace.operators import operators_by_owner
from benchsuite.profiler.trace.splitting import RETURNED, STEP_END, STEP_START, split

SCOPES = [Scope(UNATTRIBUTED, "forward", ()), Scope(0, "forward", (0,)), Scope(1, "backward", (0, 1))]
MARKS = [Mark(0, 0), Mark(100, 1), Mark(200, 2), Mark(300, 0), Mark(2000, 0)]
# The host is done by 300 and waits; the kernels run long after the layers that launched them have returned.
TRACE = Trace(
    marks=MARKS,
    calls=[OperatorCall(110, 190, "aten::linear", 1), OperatorCall(120, 180, "aten::addmm", 2)],
    launches=[Launch(205, 210, 1), Launch(250, 255, 2)],
    kernels=[
        Kernel(400, 900, "gemm", 7, launch_id=1, operator_id=2),  # The driver's clock puts its launch too late.
        Kernel(800, 1200, "triton_fused", 8, launch_id=2, operator_id=0),
        Kernel(1500, 1550, "from nowhere", 7, launch_id=9, operator_id=0),
    ],
)
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def trace_of(*runs, marks=MARKS):
    """Each run is the time of a launch, or None, and its kernel's start, end and name."""
    trace = Trace(marks=list(marks))
    for number, (launched, start, end, name) in enumerate(runs, 1):
        trace.kernels.append(Kernel(start, end, name, number, number, 0))
        if launched is not None:
            trace.launches.append(Launch(launched, launched + 5, number, "other" if "Memcpy" in name else "kernel"))
    trace.sort()
    return trace


def spent(trace):
    return device_time(trace, charges(trace), len(SCOPES))


def activity_of(trace):
    activity = Activity()
    activity.add(trace, charges(trace))
    return {row.owner: row for row in activity.by_owner(SCOPES, 1)}


def test_kernels_are_charged_to_who_launched_them_and_overlap_is_split():
    assert spent(TRACE) == ([50, 450, 350], 1150)


def test_operators_hold_their_kernels():
    operators = operators_by_owner([TRACE, TRACE], SCOPES, on_host=False)
    (linear,), (fused,) = operators[0], operators[1]
    assert (linear.name, linear.calls, linear.kernels) == ("aten::linear", 1, ["gemm"])
    assert (linear.ms, linear.host_ms) == pytest.approx((450e-6, 80e-6))
    assert (fused.name, fused.phase, fused.ms) == ("triton_fused", "backward", pytest.approx(350e-6))


def test_the_chrome_trace_names_each_kernel_s_layer():
    events = Timeline([TRACE], SCOPES, ["net", "head"]).to_chrome()["traceEvents"]
    kernels = [(event["tid"], event["args"]["layer"]) for event in events if event.get("cat") == "kernel"]
    assert kernels == [(7, "net"), (8, "head"), (7, "unattributed")]


@pytest.mark.parametrize("beside", [NCCL, "Memcpy HtoD (Pinned -> Device)"])
def test_communication_takes_no_time_from_compute(beside):
    trace = trace_of((110, 400, 1000, beside), (210, 500, 900, "gemm"))
    assert spent(trace) == ([0, 200, 400], 1400)
    assert activity_of(trace)[0].collective_ms == pytest.approx(200e-6 if beside == NCCL else 0)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("rcclGenericKernel<2, false>(ncclDevComm*)", "collective"),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>", "collective"),
        ("multimem_all_reduce_kernel", "collective"),
        ("triton_poi_fused_add_all_reduce_3", None),
        ("void at::native::small_reduce_kernel", None),
        ("Memcpy DtoD (Device -> Device)", None),
        ("Memcpy DtoH (Device -> Pageable)", "to_host"),
    ],
)
def test_what_counts_as_communication(name, kind):
    assert transfer_of(name) == kind


def test_a_kernel_launched_before_the_trace_goes_to_no_layer_whichever_runs_beside_it():
    trace = trace_of((None, 100, 300, "old"), (110, 300, 400, "new"))
    assert spent(trace) == ([200, 100, 0], 1700)
    assert 0 not in activity_of(trace)


def test_a_graph_s_kernels_all_go_to_the_layer_that_launched_it():
    kernels = [Kernel(start, start + 100, "node", 7, 5, 0) for start in (400, 600, 800)]
    trace = Trace(MARKS, launches=[Launch(210, 220, 5, "graph")], kernels=kernels, returned_ns=300)
    assert spent(trace) == ([0, 0, 300], 1700)
    # The gaps between its kernels are not the host's fault.
    idle_ns = {owner: round(1e6 * row.idle_ms) for owner, row in activity_of(trace).items()}
    assert idle_ns == {"unattributed": 100, 0: 100, 1: 20}


def test_a_launch_is_trusted_over_a_link_to_an_operator_of_another_time():
    marks = [Mark(0, 1), Mark(5_000_000, 2), Mark(9_000_000, 0)]
    call, launch = OperatorCall(10, 90, "aten::add", 3), Launch(6_000_000, 6_000_005, 1)
    assert spent(Trace(marks, [call], [launch], [Kernel(7_000_000, 7_000_050, "k", 7, 1, 3)]))[0] == [0, 0, 50]


def test_a_copy_into_pageable_memory_is_a_wait():
    trace = trace_of((110, 120, 900, "gemm"), (210, 900, 910, "Memcpy DtoH (Device -> Pageable)"))
    trace.launches[1:] = [Launch(210, 915, 2, "other"), Launch(220, 222, 3, "synchronization")]
    row = activity_of(trace)[1]
    assert (row.synchronizations, row.copies_to_host, row.synchronization_ms) == (1, 1, pytest.approx(707e-6))


def test_a_trace_that_lacks_the_profiler_s_own_wait_has_no_count_of_waits():
    trace = trace_of((110, 120, 900, "gemm"))
    trace.returned_ns = 300
    assert activity_of(trace)[0].synchronizations is None
    trace.launches.append(Launch(305, 901, 9, "synchronization"))
    assert activity_of(trace)[0].synchronizations == 0


RUNS = st.lists(
    st.tuples(st.integers(0, 299), st.integers(0, 900), st.integers(0, 100), st.sampled_from(["k", NCCL])), max_size=20
).map(lambda runs: [(at, at + delay, at + delay + length, name) for at, delay, length, name in runs])


def instants(runs):
    return len({instant for _, start, end, _ in runs for instant in range(start, end)})


@given(RUNS)
def test_shares_add_up_to_the_busy_time_and_gaps_to_no_more_than_the_rest(runs):
    trace = trace_of(*runs)
    by_scope, idle = spent(trace)
    assert (sum(by_scope), idle) == (instants(runs), 2000 - instants(runs))
    computing = sum(charge.share_ns for charge in charges(trace) if charge.kernel.name == "k")
    assert computing == instants([run for run in runs if run[3] == "k"])
    assert round(1e6 * sum(row.idle_ms for row in activity_of(trace).values())) <= idle


@given(st.lists(RUNS, min_size=1, max_size=3), st.integers(-50_000, 50_000), st.sets(st.integers(1, 20), max_size=2))
def test_steps_keep_their_own_kernels_whatever_the_error_of_the_stamps(steps, skew, dropped):
    runs, marks = [], []
    for number, step in enumerate(steps):
        at = 3000 * number
        runs += [(at + launched, at + start + skew, at + end + skew, name) for launched, start, end, name in step]
        own = [Mark(-1, STEP_START), *MARKS[:-1], Mark(300, RETURNED), MARKS[-1], Mark(2001, STEP_END)]
        marks += [Mark(at + time, scope_id) for time, scope_id in own]
    ends = [(at, at + skew, at + skew + 1, "spin_kernel") for at in (-100, 10_000)]
    whole = trace_of(*runs, *ends, marks=marks)
    dropped = {number for number in dropped if number <= len(runs)}
    whole.kernels = [kernel for kernel in whole.kernels if kernel.launch_id not in dropped]
    traces = split(whole)
    assert {launch.launch_id for trace in traces for launch in trace.lost} == dropped
    for trace, step in zip(traces, steps, strict=True):
        assert trace.covered and len(trace.kernels) + len(trace.lost) == len(step)
        assert trace.lost or spent(trace) == spent(trace_of(*step))


def test_a_step_beyond_the_last_recorded_kernel_is_not_complete():
    marks = [Mark(-1, STEP_START), *MARKS, Mark(2001, STEP_END)]
    whole = trace_of((-100, -90, -80, "spin_kernel"), (110, 120, 900, "gemm"), marks=marks)
    whole.launches.append(Launch(3000, 3005, 9))
    assert [(trace.lost, trace.is_complete) for trace in split(whole)] == [([], False)]


def raw(name, start, device=DeviceType.CPU, ids=(0, 0), annotation=False, size=0, index=0):
    values = {"name": name, "start_ns": start, "end_ns": start + 5, "device_type": device, "nbytes": size}
    values |= {"correlation_id": ids[0], "linked_correlation_id": ids[1], "device_resource_id": 7}
    values |= {"is_user_annotation": annotation, "device_index": index}
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_raw_events_are_sorted_by_kind():
    trace = Trace()
    events = [
        raw("void at::native::add<float>", 50, DeviceType.CUDA, ids=(31, 4)),
        raw("Optimizer.step#SGD.step", 50, DeviceType.CUDA, annotation=True),
        *(raw(wait, 60, DeviceType.CUDA) for wait in ("Stream Sync", "Context Sync", "Stream Wait Event")),
        raw("cudaLaunchKernel", 22, ids=(31, 4)),
        raw("hipExtModuleLaunchKernel", 23, ids=(32, 0)),
        raw("cudaGraphLaunch", 24, ids=(33, 0)),
        raw("cudaStreamSynchronize", 25, ids=(34, 0)),
        raw("cudaMemcpyAsync", 26, ids=(35, 0)),
        raw("aten::add", 20, ids=(4, 0)),
        raw("autograd::engine::evaluate_function: AddBackward0", 15),
        raw("benchsuite scope 3", 10),
        raw("[memory]", 21, DeviceType.CUDA, size=512),
        raw("[memory]", 21, DeviceType.CUDA, size=64, index=1),
        raw("[memory]", 21, size=8),
    ]
    kineto.read_events(events, torch.device("cuda:0"), trace)
    kinds = ["kernel", "kernel", "graph", "synchronization", "other"]
    assert trace == Trace(
        [(10, 3)],
        [(20, 25, "aten::add", 4)],
        [(22 + n, 27 + n, 31 + n, kind, 7, events[5 + n].name()) for n, kind in enumerate(kinds)],
        [(50, 55, events[0].name(), 7, 31, 4, 0)],
        [(21, 512, 0)],
        [(21, 8, 0)],
    )
