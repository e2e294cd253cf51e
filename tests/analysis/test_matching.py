import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reported import with_spec
from simulated import TEMPLATE, Network, failed, save

from benchsuite.analysis.matching import latest_in, latest_of
from benchsuite.results.store import each_result

CHOICES = ("a", "b"), ("cpu", "cuda:0", "cuda:1"), (None, 2), ("Xeon", "Epyc"), ("ok", "failed", "failed early")
RUNS = st.lists(st.tuples(st.integers(0, 5), *map(st.sampled_from, CHOICES)), min_size=1, max_size=12)


@given(RUNS)
def test_the_index_chooses_the_same_runs_as_reading_every_result(tmp_path_factory, runs):
    folder = tmp_path_factory.mktemp("results")
    for seed, (night, model, device, threads, cpu, end) in enumerate(runs):
        result = Network(model, 6, seed).result(night=night, cpu=cpu, threads=None if end == "failed early" else 2)
        result = with_spec(result, device=device, threads=threads)
        save(folder, result if end == "ok" else failed(result))
    assert list(latest_in(folder, pytest.fail).items()) == list(latest_of([*each_result(folder, pytest.fail)]).items())


def test_a_folder_of_many_nights_needs_little_more_memory_than_one_night(tmp_path):
    root, *layers = TEMPLATE.profile.layers
    profile = replace(TEMPLATE.profile, layers=[replace(root, type="a large profile " * 10_000), *layers])

    def peak_bytes(nights):
        network, folder = Network(), tmp_path / str(nights)
        save(folder, *(replace(network.result(night=night), profile=profile) for night in range(nights)))
        tracemalloc.start()
        try:
            assert len(latest_in(folder, pytest.fail)) == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(100) < 3 * peak_bytes(2)
