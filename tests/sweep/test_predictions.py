import pytest

from benchsuite.results.spec import RunSpec
from benchsuite.sweep.plan import Entry
from benchsuite.sweep.predictions import with_predicted_requests

pytestmark = pytest.mark.slow


def test_a_job_asks_for_what_a_large_batch_is_predicted_to_need():
    """Training resnet18 keeps about 22 MB for each image. With both margins, 1,024 images need about 40 GiB."""
    entries = [
        Entry(spec=RunSpec(model="resnet18", test="train", batch_size=size), cpus=1, memory_gb=1, minutes=1)
        for size in (2, 1024)
    ]
    assert [entry.memory_gb for entry in with_predicted_requests(entries)] == [1, 64]
