"""Asks Linux to refuse the writes that were not redirected. That needs no privilege, and children inherit it."""

import ctypes
import errno
import os
import platform
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from benchsuite.sandbox.overlay import real

_libc = ctypes.CDLL(None, use_errno=True)
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2

# From linux/landlock.h. These calls have the same numbers on all architectures.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION = PATH_BENEATH = 1
WRITE_FILE, REMOVE_AND_MAKE, REFER, TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14

# For each architecture: its number for seccomp; the calls that open a file, with the position of their flags; and the
# calls that create, remove, rename or change an entry.
# fmt: off
_CALLS = {
    "x86_64": (0xC000003E, {2: 1, 257: 2}, (76, *range(82, 89), 90, 92, 94, 132, 133, 235, *range(258, 262),
                                            *range(263, 267), 268, 280, 316, 437, 452)),
    "aarch64": (0xC00000B7, {56: 2}, (*range(33, 39), 45, 53, 54, 88, 276, 437, 452)),
}
# fmt: on
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _DENY = 0x7FFF_0000, 0x0005_0000 | errno.EACCES


def _checked(answer: int) -> int:
    if answer < 0:
        raise OSError(ctypes.get_errno(), f"the kernel cannot protect files: {os.strerror(ctypes.get_errno())}")
    return answer


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    return int(_libc.syscall(*words))


def _prctl(option: int, value: int, pointer: bytes | None = None) -> None:
    _checked(_libc.prctl(option, ctypes.c_ulong(value), pointer, None, None))


def landlock_version() -> int:
    """0 if the kernel has no Landlock. It came with Linux 5.13, and can be switched off."""
    return max(_call(CREATE_RULESET, None, 0, ASK_VERSION), 0) if sys.platform == "linux" else 0


def allow_writes_only_under(paths: Iterable[str]) -> None:
    """For this thread and all that it starts. The kernel must have Landlock."""
    version = landlock_version()
    handled = WRITE_FILE | REMOVE_AND_MAKE | (REFER if version >= 2 else 0) | (TRUNCATE if version >= 3 else 0)
    ruleset = _checked(_call(CREATE_RULESET, struct.pack("Q", handled), 8, 0))
    for path in paths:
        with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            entry = real.open(path, os.O_PATH)
            rights = handled if stat.S_ISDIR(os.fstat(entry).st_mode) else handled & (WRITE_FILE | TRUNCATE)
            _call(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, entry), 0)
            os.close(entry)
    _prctl(PR_SET_NO_NEW_PRIVS, 1)
    _checked(_call(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def refuse_writes() -> None:
    """For a kernel without Landlock. seccomp cannot see paths, so this refuses writes everywhere.

    Opening for both reading and writing stays possible, because programs open devices in that way.
    """
    if sys.platform != "linux" or platform.machine() not in _CALLS:
        raise OSError(errno.EACCES, "Permission denied: this system cannot stop another program's writes")
    architecture, openers, changers = _CALLS[platform.machine()]
    deny, allow = (_RETURN, 0, 0, _DENY), (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), deny, (_LOAD, 0, 0, 0)]
    for number in changers:
        program += [(_IF_EQUAL, 0, 1, number), deny]
    writing = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
    for number, position in openers.items():
        program += [
            (_IF_EQUAL, 0, 4, number),
            (_LOAD, 0, 0, 16 + 8 * position),
            (_IF_ANY_BIT, 0, 1, writing),
            deny,
            allow,
        ]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    _prctl(PR_SET_NO_NEW_PRIVS, 1)
    _prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
