"""Turning part of a file into zeros that take no room."""

import ctypes
from typing import BinaryIO

_KEEP_SIZE, _PUNCH_HOLE = 1, 2

_libc = ctypes.CDLL(None)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def punch(file: BinaryIO, offset: int, length: int) -> bool:
    """Says whether the filesystem did. If not, the range is as it was or partly zero."""
    file.flush()
    return bool(_libc.fallocate(file.fileno(), _KEEP_SIZE | _PUNCH_HOLE, offset, length) == 0)
