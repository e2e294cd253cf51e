"""The numbers in a model's metadata.toml."""

import pytest

from benchsuite.errors import UsageError
from benchsuite.results.spec import RunSpec
from benchsuite.sweep import memory
from benchsuite.zoo.loading.metadata import read_metadata

REQUIRED = """
description = "A net"
domain = "vision"
library = "torch"
workload_version = 1
batch_size = { cpu = { train = 2, eval = 2.0 }, accelerator = { train = 8, eval = 8 } }
"""


def read(folder, line):
    (folder / "metadata.toml").write_text(REQUIRED + line)
    return read_metadata(folder)


@pytest.mark.parametrize(
    ("value", "need", "request_gb"), [("0.5", 0.5, 4), ("{ train = 8, eval = 6.5 }", 6.5, 16), ("3", 3, 4)]
)
def test_memory_may_be_a_fraction(value, need, request_gb, tmp_path):
    about, spec = read(tmp_path, f"memory_gb = {value}"), RunSpec(model="net", test="eval", batch_size=2)
    assert (memory.need_gb(spec, about), memory.request_gb(spec, about)) == (need, request_gb)


def test_counts_may_be_written_as_floats_and_minutes_are_rounded_up(tmp_path):
    about = read(tmp_path, "parameters = 25.6e6\nminutes = 0.5")
    assert repr([about.parameters, about.minutes, about.default_batch_size("eval", "cpu")]) == "[25600000, 1, 2]"


@pytest.mark.parametrize("value", ["0", "-0.5", "nan", "inf", "1e300", "true", '"8 GB"', "{ eval = nan }", "{}"])
@pytest.mark.parametrize("key", ["memory_gb", "minutes"])
def test_other_amounts_are_refused(key, value, tmp_path):
    with pytest.raises(UsageError, match=f"{key} must be a number above 0"):
        read(tmp_path, f"{key} = {value}")
