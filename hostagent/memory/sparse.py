"""Sparse files as a record of changed pages: a hole is a page that did not change."""

import errno
import os
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from hostagent.memory.layer import PAGE_SIZE, Pages, Span, in_steps
from ramet.errors import CorruptData


def data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch that is no hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def reports_holes_exactly(directory: Path) -> bool:
    """Not so where blocks are larger than pages, or where written zeros become holes."""
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.truncate(1024 * PAGE_SIZE)
        try:
            os.pwrite(file.fileno(), b"x" * PAGE_SIZE, PAGE_SIZE)
            os.pwrite(file.fileno(), bytes(PAGE_SIZE), 3 * PAGE_SIZE)
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno == errno.ENOSPC:
                return True  # The agent must start on a full disk, as it is how snapshots are deleted.
            raise
        return list(data_ranges(file.fileno())) == [(PAGE_SIZE, 2 * PAGE_SIZE), (3 * PAGE_SIZE, 4 * PAGE_SIZE)]


class SparsePages(Pages):
    """Owns the file. It is read and never mapped, since whoever wrote it could still cut it short."""

    def __init__(self, file: BinaryIO, memory_bytes: int) -> None:
        self._file, self._memory_bytes = file, memory_bytes

    @cached_property
    def _spans(self) -> list[Span]:
        ranges = list(data_ranges(self._file.fileno()))
        if any(start % PAGE_SIZE or end % PAGE_SIZE or end > self._memory_bytes for start, end in ranges):
            raise CorruptData("The VM's engine wrote something other than whole pages of its memory.")
        return [Span(start // PAGE_SIZE, (end - start) // PAGE_SIZE) for start, end in ranges]

    @property
    def size(self) -> int:
        return sum(span.pages for span in self._spans) * PAGE_SIZE

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        # Reading ahead would only fill the page cache with the holes' zeros.
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for first, pages in in_steps(self._spans):
            data = os.pread(self._file.fileno(), pages * PAGE_SIZE, first * PAGE_SIZE)
            if len(data) != pages * PAGE_SIZE:
                raise CorruptData("The VM's engine cut its saved memory short.")
            yield first, data

    def close(self) -> None:
        self._file.close()
