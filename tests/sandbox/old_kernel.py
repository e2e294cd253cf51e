"""Runs a command as on a kernel without Landlock: a seccomp filter answers its first call with ENOSYS."""

import ctypes
import errno
import os
import struct
import sys

LANDLOCK_CREATE_RULESET = 444
PROGRAM = [
    (0x20, 0, 0, 0),
    (0x15, 0, 1, LANDLOCK_CREATE_RULESET),
    (6, 0, 0, 0x50000 | errno.ENOSYS),
    (6, 0, 0, 0x7FFF0000),
]

if __name__ == "__main__":
    code, libc = (
        ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in PROGRAM)),
        ctypes.CDLL(None),
    )
    assert libc.prctl(38, ctypes.c_ulong(1), None, None, None) == 0
    assert libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(PROGRAM), ctypes.addressof(code)), None, None) == 0
    os.execvp(sys.argv[1], sys.argv[1:])
