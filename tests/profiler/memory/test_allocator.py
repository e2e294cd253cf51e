from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from benchsuite.profiler.memory.allocator import MIB, CachingAllocator


def test_the_segments_have_the_sizes_of_torch():
    for request, segment in ((1, 2), (MIB, 2), (MIB + 1, 20), (10 * MIB - 512, 20), (10 * MIB, 10), (11 * MIB, 12)):
        allocator = CachingAllocator()
        allocator.allocate(request)
        assert allocator.reserved_bytes == segment * MIB


def test_free_blocks_of_different_segments_do_not_serve_a_larger_request():
    for expandable, reserved in ((False, 160), (True, 80)):
        allocator = CachingAllocator(expandable=expandable)
        for span in [allocator.allocate(40 * MIB), allocator.allocate(40 * MIB)]:
            allocator.free(span)
        allocator.allocate(80 * MIB)
        assert allocator.reserved_bytes == reserved * MIB


@given(st.lists(st.tuples(st.integers(1, 2**10) | st.integers(1, 2**26), st.none() | st.integers(0, 50)), max_size=60))
def test_blocks_never_overlap_and_all_memory_comes_back(steps):
    allocator, alive = CachingAllocator(), []
    for size, to_free in steps:
        alive.append(allocator.allocate(size))
        assert alive[-1].size >= size
        if to_free is not None:
            allocator.free(alive.pop(to_free % len(alive)))
        ordered = sorted((span.address, span.address + span.size) for span in alive)
        assert all(end <= start for (_, end), (start, _) in pairwise(ordered))
        assert sum(span.size for span in alive) <= allocator.reserved_bytes
    for span in alive:
        allocator.free(span)
    allocator.empty_cache()
    assert allocator.reserved_bytes == 0
