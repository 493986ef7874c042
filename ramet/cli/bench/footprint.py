"""The host memory that a Ramet takes, with its page cache and its page tables."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from ramet.files import MIB

# No process is charged with these, so the whole host's are taken. Buffers are the caches of block devices.
_OF_THE_KERNEL = ("SUnreclaim", "VmallocUsed", "SecPageTables", "Buffers")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


@dataclass(frozen=True)
class Footprint:
    private_mb: float
    cache_mb: float
    kernel_mb: float

    @property
    def total_mb(self) -> float:
        return self.private_mb + self.cache_mb + self.kernel_mb

    def __sub__(self, other: Self) -> "Footprint":
        return Footprint(*(ours - theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))


def read_all(roots: Iterable[int], name: str) -> Iterator[str]:
    """A file of /proc, for these processes and all their descendants."""
    found = [Path(f"/proc/{pid}") for pid in roots]
    for process in found:
        with suppress(OSError):  # It has just ended.
            for children in process.glob("task/*/children"):
                found += (Path(f"/proc/{pid}") for pid in children.read_text().split())
            yield (process / name).read_text()


def sum_mb(text: str, *fields: str) -> float:
    """Of lines such as those of /proc/meminfo."""
    return sum(map(int, re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+) kB", text, re.MULTILINE))) / 1024


def cached_mb(path: Path) -> float:
    """How much of a file is in the page cache. Asking reads none of it."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return 0
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
            resident = ctypes.create_string_buffer(-(-len(mapping) // mmap.PAGESIZE))
            if _libc.mincore(ctypes.addressof(ctypes.c_char.from_buffer(mapping)), len(mapping), resident):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return resident.raw.count(1) * mmap.PAGESIZE / MIB


def files_under(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Each once, however many names it has."""
    seen = set()
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if (status := path.stat()).st_ino not in seen and path.is_file():
                    seen.add(status.st_ino)
                    yield path, status


def _disk_daemons() -> Iterator[int]:
    for path in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):
            if path.read_text() == "overlaybd-tcmu\n":
                yield int(path.parent.name)


def measure(pids: Iterable[int], home: Path) -> Footprint:
    statuses, cache_mb = "".join(read_all([*pids, *_disk_daemons()], "status")), 0.0
    for path, _ in files_under(home):
        with suppress(FileNotFoundError):
            cache_mb += cached_mb(path)
    kernel_mb = sum_mb(statuses, "VmPTE") + sum_mb(Path("/proc/meminfo").read_text(), *_OF_THE_KERNEL)
    return Footprint(sum_mb(statuses, "RssAnon", "RssShmem"), cache_mb, kernel_mb)
