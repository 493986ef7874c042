"""Copying a sparse file as cheaply as its filesystem allows."""

import fcntl
import os
from pathlib import Path

from hostagent.memory.sparse import data_ranges

_FICLONE = 0x40049409


def clone(source: Path, target: Path) -> bool:
    """Returns whether the filesystem shared the blocks, which costs next to nothing."""
    with source.open("rb", buffering=0) as old, target.open("xb", buffering=0) as new:
        try:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        except OSError:
            _copy_data(old.fileno(), new.fileno())
            return False
    return True


def _copy_data(old: int, new: int) -> None:
    os.ftruncate(new, os.fstat(old).st_size)
    for at, end in data_ranges(old):
        os.lseek(new, at, os.SEEK_SET)
        while at < end:
            at += os.sendfile(new, old, at, end - at)
