"""The memory layer format: the pages that one capture changed. docs/snapshot-format.md has the layout."""

import mmap
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hostagent.memory.holes import punch
from ramet.errors import CorruptData

MAGIC = b"RAMETMEM"
VERSION = 1
PAGE_SIZE = 4096
_STEP_PAGES = 256
_HOLE_PAGES = 16  # A hole costs a filesystem more time than writing fewer zeros does.

_HEADER = struct.Struct("<8sIIQQQ")  # magic, version, page size, pages of memory, pages of data, runs
_RUN = struct.Struct("<QII")  # first page, pages, kind
_ZERO_PAGE = bytes(PAGE_SIZE)


class Kind(IntEnum):
    DATA = 1
    ZERO = 2


class Span(NamedTuple):
    first: int
    pages: int


class Pages(ABC):
    """Pages taken from a VM. Reading them blocks."""

    @property
    @abstractmethod
    def size(self) -> int:
        """In bytes."""

    @abstractmethod
    def pieces(self) -> Iterator[tuple[int, bytes]]:
        """Whole pages in ascending order, each stretch with the number of its first."""


@dataclass(frozen=True)
class PackedPages(Pages):
    """Ascending spans, and their contents one after the other."""

    spans: Sequence[Span]
    data: mmap.mmap | bytes

    @property
    def size(self) -> int:
        return sum(span.pages for span in self.spans) * PAGE_SIZE

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        at = 0
        for first, pages in in_steps(self.spans):
            yield first, self.data[at : at + pages * PAGE_SIZE]
            at += pages * PAGE_SIZE


def in_steps(spans: Iterable[Span]) -> Iterator[Span]:
    for first, pages in spans:
        for done in range(0, pages, _STEP_PAGES):
            yield Span(first + done, min(_STEP_PAGES, pages - done))


def write_layer(path: Path, pieces: Iterable[tuple[int, bytes]], previous: Path) -> int:
    """Store those pages that differ from the memory file `previous`, and return how many bytes of them did."""
    runs: list[list[int]] = []
    data_pages = 0
    with previous.open("rb", buffering=0) as before, path.open("xb", buffering=1 << 20) as layer:
        layer.seek(PAGE_SIZE)
        for first, new in pieces:
            old = os.pread(before.fileno(), len(new), first * PAGE_SIZE)
            if old == new:
                continue
            for number, at in enumerate(range(0, len(new), PAGE_SIZE), start=first):
                page = new[at : at + PAGE_SIZE]
                if old.startswith(page, at):
                    continue
                kind = Kind.ZERO if page == _ZERO_PAGE else Kind.DATA
                if runs and runs[-1][2] == kind and runs[-1][0] + runs[-1][1] == number:
                    runs[-1][1] += 1
                else:
                    runs.append([number, 1, kind])
                if kind == Kind.DATA:
                    layer.write(page)
                    data_pages += 1
        layer.write(b"".join(_RUN.pack(*run) for run in runs))
        layer.truncate()
        layer.seek(0)
        memory_pages = os.fstat(before.fileno()).st_size // PAGE_SIZE
        layer.write(_HEADER.pack(MAGIC, VERSION, PAGE_SIZE, memory_pages, data_pages, len(runs)))
    return sum(pages for _, pages, _ in runs) * PAGE_SIZE


def _read_runs(layer: BinaryIO, name: str, memory_size: int) -> list[tuple[Span, int]]:
    header = layer.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise CorruptData(f"Memory layer {name} is corrupt: its header is wrong.")
    _, version, page_size, memory_pages, data_pages, count = _HEADER.unpack(header)
    if version != VERSION:
        raise CorruptData(f"Memory layer {name} has format version {version}, and this Ramet reads {VERSION}.")
    runs_at = (1 + data_pages) * PAGE_SIZE
    sizes = (page_size, memory_pages * PAGE_SIZE, runs_at + count * _RUN.size)
    if sizes != (PAGE_SIZE, memory_size, os.fstat(layer.fileno()).st_size):
        raise CorruptData(f"Memory layer {name} is corrupt: its sizes do not add up.")
    layer.seek(runs_at)
    runs = [(Span(first, pages), kind) for first, pages, kind in _RUN.iter_unpack(layer.read())]
    in_bounds = all(span.first + span.pages <= memory_pages and kind in (Kind.DATA, Kind.ZERO) for span, kind in runs)
    if not in_bounds or sum(span.pages for span, kind in runs if kind == Kind.DATA) != data_pages:
        raise CorruptData(f"Memory layer {name} is corrupt: its runs do not add up.")
    layer.seek(PAGE_SIZE)
    return runs


def apply_layer(path: Path, memory: Path) -> None:
    with path.open("rb", buffering=1 << 20) as layer, memory.open("r+b") as target:
        for span, kind in _read_runs(layer, path.name, os.fstat(target.fileno()).st_size):
            for first, pages in in_steps([span]):
                if kind == Kind.ZERO and pages >= _HOLE_PAGES and punch(target, first * PAGE_SIZE, pages * PAGE_SIZE):
                    continue
                target.seek(first * PAGE_SIZE)
                target.write(layer.read(pages * PAGE_SIZE) if kind == Kind.DATA else bytes(pages * PAGE_SIZE))


def squash_layers(layers: Sequence[Path], before: Path, after: Path, merged: Path) -> None:
    """Write one layer that does what `layers` did, which was to turn the memory file `before` into `after`."""
    size = after.stat().st_size
    touched: list[Span] = []
    for path in layers:
        with path.open("rb") as layer:
            touched += (span for span, _ in _read_runs(layer, path.name, size))
    union: list[Span] = []
    for first, pages in sorted(touched):
        if union and first <= sum(union[-1]):
            union[-1] = Span(union[-1].first, max(sum(union[-1]), first + pages) - union[-1].first)
        else:
            union.append(Span(first, pages))
    with after.open("rb", buffering=0) as memory:
        pieces = ((at, os.pread(memory.fileno(), n * PAGE_SIZE, at * PAGE_SIZE)) for at, n in in_steps(union))
        write_layer(merged, pieces, before)
