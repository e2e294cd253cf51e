import subprocess
import sys

PROGRAM = """
import ctypes
from benchsuite.runner.worker import heap
library = ctypes.CDLL(None)
library.malloc.restype, library.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
blocks = [library.malloc(100_000) for _ in range(40)]
for block in blocks[10:30]:
    library.free(block)
{}
print(blocks[10] <= library.malloc(120_000) < blocks[30] or blocks[10] <= library.malloc(1_000_000) < blocks[30])
"""


def test_a_large_block_goes_into_no_hole_that_was_filled():
    outputs = [
        subprocess.check_output([sys.executable, "-c", PROGRAM.format(line)]) for line in ("", "heap.fill_holes()")
    ]
    assert outputs == [b"True\n", b"False\n"]


LISTING = """
import ctypes, gc
from benchsuite.runner.worker import heap
library, many = ctypes.CDLL(None), []
library.malloc.restype = ctypes.c_void_p
for _ in range(10**6):
    many.append([])
assert sum(1 for _ in {}) > len(many)
size = ctypes.c_size_t.from_address(library.malloc(4 * 10**6) - 8).value
print("mapped" if size & 2 else "in the heap")
"""


def test_listing_all_objects_does_not_change_where_large_blocks_go():
    ways = "gc.get_objects()", "heap.all_objects()"
    outputs = [subprocess.check_output([sys.executable, "-c", LISTING.format(way)]) for way in ways]
    assert outputs == [b"in the heap\n", b"mapped\n"]
