"""What differs between two CUDA runs of the same code is no change."""

from dataclasses import replace

import pytest
from reported import real_profile
from simulated import Network

from benchsuite.analysis.details import bisect_commands, counter_changes
from benchsuite.results.result import Source


def on_cuda(precision="fp32", **fields):
    result = Network().result()
    return replace(result, spec=replace(result.spec, device="cuda", precision=precision), **fields)


@pytest.mark.parametrize(("autotuned", "changed"), [(False, ["kernels"]), (True, []), (None, [])])
def test_kernels_are_counted_only_without_autotuning(autotuned, changed):
    old, new = (on_cuda(profile=replace(real_profile(), autotuned=autotuned, kernel_launches=n)) for n in (33, 35))
    assert [change.name for change in counter_changes(old, new)] == changed


@pytest.mark.parametrize(("precision", "is_named"), [("fp32", True), ("torch_default", False)])
def test_a_bisect_command_keeps_the_precision(precision, is_named):
    old, new = (on_cuda(precision, source=Source(commit=digit * 40, dirty=False, branch=None)) for digit in "12")
    [command] = bisect_commands(old, new)
    assert (f"--precision {precision}" in command) == is_named
