"""What a VM's process has used, as the host's kernel counts it. Looking wakes no guest."""

import mmap
import os
from contextlib import suppress
from dataclasses import dataclass

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Usage:
    pid: int
    cpu_s: float
    moved_bytes: int
    """Read and written: to its disk, but also to its network and its guest channel."""


def _read(pid: int, name: str) -> bytes:
    # No file object, as this runs for every sandbox.
    descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def usage_of(pid: int) -> Usage | None:
    """None if it has ended."""
    try:
        fields = _read(pid, "stat").rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    moved = 0
    with suppress(OSError):  # A kernel may be built without the file.
        _, read, _, written = _read(pid, "io").split()[:4]
        moved = int(read) + int(written)
    return Usage(pid, (int(fields[11]) + int(fields[12])) / _TICKS_PER_S, moved)


def private_bytes(pid: int) -> int:
    """The memory that its end would free."""
    with suppress(FileNotFoundError, ProcessLookupError):
        _, resident, shared = _read(pid, "statm").split()[:3]
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return 0
