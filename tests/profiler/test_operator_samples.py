from hypothesis import given
from hypothesis import strategies as st

from benchsuite.profiler.samples import BETWEEN, own_times
from benchsuite.profiler.trace.events import Kernel, Mark, OperatorCall, Trace


def trace_of(*calls, **more):
    trace = Trace(marks=[Mark(0, 0), Mark(100, 0)], calls=[OperatorCall(*call, 0) for call in calls], **more)
    trace.sort()
    return trace


def test_an_operator_has_its_time_without_those_that_it_calls():
    kernels = (60, 70, "inductor::cpp_fused_sin_0"), (70, 75, "inductor::cpp_fused_sin_12")
    trace = trace_of((10, 50, "linear"), (15, 45, "addmm"), (20, 25, "copy"), (48, 58, "on another thread"), *kernels)
    expected = {"linear": 10, "addmm": 25, "copy": 5, "inductor::cpp_fused_sin": 15, BETWEEN: 45}
    assert own_times(trace, on_host=True) == expected


@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 100), st.sampled_from("abc"))))
def test_the_times_add_up_to_the_step_however_calls_overlap(spans):
    trace = trace_of(*((min(one, other), max(one, other), name) for one, other, name in spans))
    assert own_times(trace, on_host=True).total() == 100


def test_on_a_device_kernels_count_and_the_host_does_not():
    kernels = [Kernel(5, 25, "triton_poi_fused_relu_3", 0, 1, 0), Kernel(30, 40, "gemm_128", 0, 2, 0)]
    found = own_times(trace_of((0, 90, "linear"), kernels=kernels), on_host=False)
    assert found == {"triton_poi_fused_relu": 20, "gemm_128": 10}
