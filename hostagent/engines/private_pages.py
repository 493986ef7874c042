"""Finds and copies the pages that another process has written in its private mapping of a file."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import struct
import tempfile
from pathlib import Path

from hostagent.memory.layer import PAGE_SIZE, PackedPages, Span
from ramet.errors import RametError

# More than this goes through a file, which the kernel can write back, and not through memory that it cannot reclaim.
MAX_IN_MEMORY_BYTES = 256 << 20

_HEADROOM_BYTES = 4 << 20
_MADV_POPULATE_WRITE = 23
_PAGEMAP_SCAN = 0xC0606610
_IS_FILE, _IS_PRESENT, _IS_SWAPPED = 1 << 2, 1 << 3, 1 << 4
_SCAN_REGIONS = 4096
_IOV_MAX = 1024
_MAX_CALL_BYTES = 1 << 30  # A system call moves at most 2 GiB.
# The top byte of a pagemap entry: 0x80 present, 0x40 swapped, 0x20 backed by a file.
_IS_PRIVATE = bytes(bool(byte & 0xC0) and not byte & 0x20 for byte in range(256))

_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_libc.process_vm_readv.argtypes = (ctypes.c_int, *(ctypes.c_char_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


def find_mapping(pid: int, name: str, inode: int) -> int:
    """The address at which `pid` has mapped the start of a file, which may have been removed since."""
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, _, offset, _, mapped_inode, *_ = line.split()
        if int(mapped_inode) == inode and os.fsencode(name) in line and int(offset, 16) == 0:
            return int(span.split(b"-")[0], 16)
    raise RametError(f"Process {pid} does not map {name}.")


def scan_with_ioctl(pagemap: int, address: int, size: int) -> list[Span]:
    """Costs what the page tables hold. Needs Linux 6.7."""
    regions = ctypes.create_string_buffer(_SCAN_REGIONS * 24)
    spans, at, end = [], address, address + size
    while at < end:
        wanted = (_IS_FILE, _IS_FILE, _IS_PRESENT | _IS_SWAPPED, 0)  # inverted, required, any of, returned
        request = bytearray(struct.pack("12Q", 96, 0, at, end, 0, ctypes.addressof(regions), _SCAN_REGIONS, 0, *wanted))
        count = fcntl.ioctl(pagemap, _PAGEMAP_SCAN, request)
        for start, stop, _ in struct.iter_unpack("3Q", regions[: count * 24]):  # type: ignore[arg-type]
            # Spans must never overlap, wherever the kernel said that the last scan ended.
            start = max(start, at)
            if start < stop:
                spans.append(Span((start - address) // PAGE_SIZE, (stop - start) // PAGE_SIZE))
                at = stop
        at = max(at, struct.unpack_from("Q", request, 32)[0])
    return spans


def scan_with_read(pagemap: int, address: int, size: int) -> list[Span]:
    """Costs what the mapping spans."""
    flags, pages, step = bytearray(), size // PAGE_SIZE, 1 << 17
    for done in range(0, pages, step):
        flags += os.pread(pagemap, min(step, pages - done) * 8, (address // PAGE_SIZE + done) * 8)[7::8]
    if len(flags) != pages:
        raise ProcessLookupError(errno.ESRCH, "the process has exited")
    return [Span(run.start(), len(run[0])) for run in re.finditer(b"\x01+", flags.translate(_IS_PRIVATE))]


def scan(pid: int, address: int, size: int) -> list[Span]:
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        try:
            return scan_with_ioctl(pagemap.fileno(), address, size)
        except OSError as error:
            if error.errno != errno.ENOTTY:
                raise
            return scan_with_read(pagemap.fileno(), address, size)


def _buffer(size: int, scratch: Path) -> mmap.mmap:
    if size <= MAX_IN_MEMORY_BYTES:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with tempfile.TemporaryFile(dir=scratch) as file:
        os.posix_fallocate(file.fileno(), 0, size)
        return mmap.mmap(file.fileno(), size)


def _read(pid: int, sources: list[int], target: int) -> None:
    size = sum(sources[1::2])
    remote = struct.pack(f"{len(sources)}Q", *sources)
    copied = _libc.process_vm_readv(pid, struct.pack("2Q", target, size), 1, remote, len(sources) // 2, 0)
    if copied != size:
        number = ctypes.get_errno() if copied < 0 else errno.EFAULT
        raise OSError(number, f"cannot read the VM's memory: {os.strerror(number)}")


def _copy(pid: int, address: int, spans: list[Span], buffer: mmap.mmap) -> None:
    target = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    batch: list[int] = []
    batch_bytes = 0
    for first, pages in spans:
        for done in range(0, pages * PAGE_SIZE, _MAX_CALL_BYTES):
            length = min(_MAX_CALL_BYTES, pages * PAGE_SIZE - done)
            if len(batch) == 2 * _IOV_MAX or batch_bytes + length > _MAX_CALL_BYTES:
                _read(pid, batch, target)
                batch, target, batch_bytes = [], target + batch_bytes, 0
            batch += (address + first * PAGE_SIZE + done, length)
            batch_bytes += length
    _read(pid, batch, target)


class PrivatePages:
    def __init__(self, pid: int, name: str, inode: int, size: int, scratch: Path) -> None:
        self._pid, self._name, self._inode, self._size, self._scratch = pid, name, inode, size, scratch
        self._address = 0
        self._prepared: mmap.mmap | None = None

    def _scan(self) -> tuple[list[Span], int]:
        self._address = self._address or find_mapping(self._pid, self._name, self._inode)
        spans = scan(self._pid, self._address, self._size)
        return spans, sum(span.pages for span in spans) * PAGE_SIZE

    def prepare(self) -> None:
        """Make the buffer for the next copy. Faulting it in takes longer than the copy does."""
        self._prepared = buffer = _buffer(self._scan()[1] + _HEADROOM_BYTES, self._scratch)
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(len(buffer)), _MADV_POPULATE_WRITE)

    def copy(self) -> PackedPages:
        """The process must not write to the mapping meanwhile."""
        buffer, self._prepared = self._prepared, None
        spans, size = self._scan()
        if buffer is None or len(buffer) < size:
            buffer = _buffer(size + PAGE_SIZE, self._scratch)
        _copy(self._pid, self._address, spans, buffer)
        return PackedPages(spans, buffer)
