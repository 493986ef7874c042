"""overlaybd's layer files, in the format that it calls LSMT: a header, data, an index of extents and a trailer.

They are read and written here so that an empty layer costs no process, and an image can be built with no overlaybd.
"""

import errno
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ramet.errors import CorruptData
from ramet.files import MIB, replacing

SECTOR = 512
HEADER_SIZE = 4096

_MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d2 9444084c a2d2c8ec 4fcfae8a")
# magic, size of these fields, flags, index offset, index entries, disk size, UUID, parent's UUID, version, comment
_HEADER = struct.Struct("<24sIIQQQ37s37s2xBB256x")
_IS_HEADER, _HAS_DATA, _SEALED = 1, 2, 4
_NO_UUID = b"00000000-0000-0000-0000-000000000000"

_ENTRY = struct.Struct("<QQ")  # 50 bits of disk sector and 14 of length; 55 of file sector, and one for "all zeros"
_LENGTH_SHIFT, _ZEROS_BIT = 50, 1 << 55
_PADDING_SECTOR = (1 << _LENGTH_SHIFT) - 1
# Of the 16383 that fit, as many as make whole pages.
_MAX_SECTORS = 16376
_ZERO_PAGE = bytes(4096)
# overlaybd opens no layer with more.
MAX_EXTENTS = 1_000_000

Piece = tuple[int, bytes | int]
"""An offset on the disk, with the data there or a number of bytes that read as zeros."""


class _Extent(NamedTuple):
    """All in bytes."""

    start: int
    end: int
    file: int
    shift: int | None
    """From an offset on the disk to one in the file. None for zeros."""


def _header(flags: int, disk_size: int, index_at: int = 0, entries: int = 0) -> bytes:
    fields = _HEADER.pack(_MAGIC, _HEADER.size, flags, index_at, entries, disk_size, _NO_UUID, _NO_UUID, 1, 1)
    return fields.ljust(HEADER_SIZE, b"\0")


def create_upper(data: Path, index: Path, disk_size: int) -> None:
    """Make the two files of an empty writable layer, to which overlaybd only ever appends."""
    data.write_bytes(_header(_IS_HEADER | _HAS_DATA, disk_size))
    index.write_bytes(_header(_IS_HEADER, disk_size, HEADER_SIZE))


def _find_index(file: int) -> tuple[int, int] | None:
    trailer_at = os.fstat(file).st_size - HEADER_SIZE
    if trailer_at < HEADER_SIZE:
        return None
    magic, _, flags, index_at, entries, *_ = _HEADER.unpack(os.pread(file, _HEADER.size, trailer_at))
    is_trailer = magic == _MAGIC and flags & (_IS_HEADER | _HAS_DATA | _SEALED) == _HAS_DATA | _SEALED
    return (index_at, entries) if is_trailer and HEADER_SIZE <= index_at <= trailer_at - entries * _ENTRY.size else None


def ends_with_trailer(layer: Path) -> bool:
    """A live upper ends with whatever its guest wrote last, so alone this is no proof of a seal."""
    with layer.open("rb") as file:
        return _find_index(file.fileno()) is not None


def _extents(layer: Path, file: int) -> list[_Extent]:
    found = _find_index(file)
    if found is None:
        raise CorruptData(f"Layer {layer.name} is corrupt: it does not end as a sealed overlaybd layer does.")
    index_at, entries = found
    extents: list[_Extent] = []
    for place, source in _ENTRY.iter_unpack(os.pread(file, entries * _ENTRY.size, index_at)):
        if place & _PADDING_SECTOR == _PADDING_SECTOR:
            continue
        start, length = (place & _PADDING_SECTOR) * SECTOR, (place >> _LENGTH_SHIFT) * SECTOR
        at, zeros = source % _ZEROS_BIT * SECTOR, source & _ZEROS_BIT
        if (extents and start < extents[-1].end) or not (zeros or HEADER_SIZE <= at <= index_at - length):
            raise CorruptData(f"Layer {layer.name} is corrupt: its index is out of order or points outside its data.")
        extents.append(_Extent(start, start + length, file, None if zeros else at - start))
    return extents


def reseal(layer: Path, max_disk_size: int) -> int:
    """Check a layer that a stranger made, and write all but its data anew. Returns the size of its disk, or 0.

    overlaybd serves every sandbox of the host as root, and trusts the numbers in a layer.
    """
    with layer.open("r+b") as file:
        index_at, entries = _find_index(file.fileno()) or (0, 0)
        if entries > MAX_EXTENTS or index_at % SECTOR:
            raise CorruptData(f"Layer {layer.name} is corrupt: its index is too long or out of place.")
        extents = [extent for extent in _extents(layer, file.fileno()) if extent.start < extent.end]
        file.seek(-HEADER_SIZE, os.SEEK_END)
        disk_size: int = _HEADER.unpack(file.read(_HEADER.size))[5]
        mapped = sum(end - start for start, end, _, shift in extents if shift is not None)
        if max(disk_size, extents[-1].end if extents else 0) > max_disk_size or mapped > index_at:
            raise CorruptData(f"Layer {layer.name} is corrupt: it maps more than it can hold.")
        index = b"".join(
            _ENTRY.pack(
                start // SECTOR | (end - start) // SECTOR << _LENGTH_SHIFT,
                HEADER_SIZE // SECTOR | _ZEROS_BIT if shift is None else (start + shift) // SECTOR,
            )
            for start, end, _, shift in extents
        )
        file.seek(0)
        file.write(_header(_IS_HEADER | _HAS_DATA | _SEALED, disk_size))
        file.truncate(file.seek(index_at))
        file.write(index + bytes(-len(index) % SECTOR))
        file.write(_header(_HAS_DATA | _SEALED, disk_size, index_at, len(extents)))
    return disk_size


def _overlay(below: list[_Extent], above: list[_Extent]) -> list[_Extent]:
    visible, passed = list(above), 0
    for start, end, file, shift in below:
        while passed < len(above) and above[passed].start < end:
            cover = above[passed]
            if start < cover.start:
                visible.append(_Extent(start, cover.start, file, shift))
            start = max(start, cover.end)
            if cover.end > end:
                break  # It may hide the next one too.
            passed += 1
        if start < end:
            visible.append(_Extent(start, end, file, shift))
    return sorted(visible, key=lambda extent: extent.start)


def read_chain(layers: Sequence[Path]) -> Iterator[Piece]:
    """What sealed layers, given bottom first, put on a disk, in order and without what is overwritten."""
    with ExitStack() as files:
        visible: list[_Extent] = []
        for layer in layers:
            visible = _overlay(visible, _extents(layer, files.enter_context(layer.open("rb")).fileno()))
        for start, end, file, shift in visible:
            yield start, end - start if shift is None else os.pread(file, end - start, start + shift)


def read_raw(image: Path) -> Iterator[Piece]:
    """A raw image, without its holes."""
    with image.open("rb") as file:
        descriptor, at = file.fileno(), 0
        while True:
            try:
                at = os.lseek(descriptor, at, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:  # Only a hole is left.
                    return
                raise
            data = os.pread(descriptor, MIB, at)
            yield at, data + bytes(-len(data) % SECTOR)
            at += len(data)


def without_zeros(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """For a bottom layer, where whatever is left out reads as zeros."""
    for start, data in pieces:
        if isinstance(data, bytes):
            for at in range(0, len(data), len(_ZERO_PAGE)):
                page = data[at : at + len(_ZERO_PAGE)]
                if not _ZERO_PAGE.startswith(page):
                    yield start + at, page


def write_layer(layer: Path, pieces: Iterable[Piece], disk_size: int) -> None:
    """Make a sealed layer of pieces that are in order and of whole sectors. It appears whole or not at all."""
    runs: list[list[int]] = []  # Each has a first and an end sector, and the second word of its index entries.
    with replacing(layer, durable=False) as file:
        at = file.write(_header(_IS_HEADER | _HAS_DATA | _SEALED, disk_size))
        for start, data in pieces:
            source = at // SECTOR
            if isinstance(data, bytes):
                length = file.write(data)
                at += length
            else:
                length, source = data, source | _ZEROS_BIT
            first, end = start // SECTOR, (start + length) // SECTOR
            if runs and runs[-1][1] == first and not (runs[-1][2] ^ source) & _ZEROS_BIT:
                runs[-1][1] = end
            else:
                runs.append([first, end, source])
        index = b"".join(
            _ENTRY.pack(
                sector | min(end - sector, _MAX_SECTORS) << _LENGTH_SHIFT,
                source if source & _ZEROS_BIT else source + sector - first,
            )
            for first, end, source in runs
            for sector in range(first, end, _MAX_SECTORS)
        )
        file.write(index + bytes(-len(index) % SECTOR))
        file.write(_header(_HAS_DATA | _SEALED, disk_size, at, len(index) // _ENTRY.size))
