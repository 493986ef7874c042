"""The blob format: compressed chunks with an index of their hashes. docs/snapshot-format.md has the layout.

A blob may borrow pages from another file, its lender. What a guest wrote to disk is mostly still in its page cache, so
a memory layer borrows from the disk layer that was sealed with it, and the data is stored once.
"""

import hashlib
import struct
from collections.abc import Iterator
from typing import BinaryIO

import zstandard

from ramet.blobs.store import BlobStore
from ramet.errors import CorruptData, NotFound

MAGIC = b"RAMETBLB"
VERSION = 1
CHUNK_SIZE = 1 << 20
PAGE_SIZE = 4096
# Bounds the memory that finding a lender's pages takes, to about 100 MB.
MAX_LENDER_SIZE = 4 << 30

_HEADER = struct.Struct("<8sII")  # magic, version, chunk size
_ENTRY = struct.Struct("<II32s")  # compressed size, borrowed pages, SHA-256 of the original chunk
_LOAN = struct.Struct("<IQ")  # page in the chunk, page in the lender
_FOOTER = struct.Struct("<QQ32s")  # original size, chunks, SHA-256 of the index and those two
_ZERO_PAGE = bytes(PAGE_SIZE)


class _Lender:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pages: dict[int, int] = {}
        for number in range(MAX_LENDER_SIZE // PAGE_SIZE):
            page = _read_page(file, number)
            if len(page) < PAGE_SIZE:
                break
            if page != _ZERO_PAGE:
                self._pages[hash(page)] = number

    def lend(self, chunk: bytes) -> tuple[bytes, list[bytes]]:
        """Blank out the pages that the lender has, and say where each is."""
        rest, loans = bytearray(chunk), []
        for at in range(0, len(chunk), PAGE_SIZE):
            page = chunk[at : at + PAGE_SIZE]
            number = self._pages.get(hash(page))
            if number is not None and _read_page(self._file, number) == page:
                rest[at : at + PAGE_SIZE] = _ZERO_PAGE
                loans.append(_LOAN.pack(at // PAGE_SIZE, number))
        return bytes(rest), loans


def _read_page(file: BinaryIO, number: int) -> bytes:
    file.seek(number * PAGE_SIZE)
    return file.read(PAGE_SIZE)


def _index_digest(index: bytes, size: int, chunks: int) -> bytes:
    return hashlib.sha256(index + struct.pack("<QQ", size, chunks)).digest()


def _encode(source: BinaryIO, lender: _Lender | None) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor(level=1)
    entries, size = [], 0
    yield _HEADER.pack(MAGIC, VERSION, CHUNK_SIZE)
    while chunk := source.read(CHUNK_SIZE):
        rest, loans = lender.lend(chunk) if lender else (chunk, [])
        compressed = compressor.compress(rest + b"".join(loans))
        entries.append(_ENTRY.pack(len(compressed), len(loans), hashlib.sha256(chunk).digest()))
        size += len(chunk)
        yield compressed
    index = b"".join(entries)
    yield index + _FOOTER.pack(size, len(entries), _index_digest(index, size, len(entries)))


def pack(store: BlobStore, key: str, source: BinaryIO, lender: BinaryIO | None = None) -> str:
    """Store the contents of `source`, and return the blob's digest."""
    store.put(key, _encode(source, _Lender(lender) if lender else None))
    return Blob(store, key).digest


class Blob:
    """A stored blob. Any chunk can be read alone, and none is returned unless it matches its hash."""

    def __init__(self, store: BlobStore, key: str, expected_digest: str | None = None) -> None:
        self._store, self._key = store, key
        stored_size = store.size(key)
        if stored_size is None:
            raise NotFound(f"The blob store has no {key}.")
        if stored_size < _HEADER.size + _FOOTER.size:
            raise self._corrupt("it is cut short")
        magic, version, chunk_size = _HEADER.unpack(store.read(key, 0, _HEADER.size))
        if magic == MAGIC and version != VERSION:
            raise CorruptData(f"Blob {key} has format version {version}, and this Ramet reads {VERSION}. Upgrade it.")
        if magic != MAGIC or chunk_size != CHUNK_SIZE:
            raise self._corrupt("its header is wrong")
        size, chunks, digest = _FOOTER.unpack(store.read(key, stored_size - _FOOTER.size, _FOOTER.size))
        index_at = stored_size - _FOOTER.size - chunks * _ENTRY.size
        index = store.read(key, index_at, chunks * _ENTRY.size) if index_at >= _HEADER.size else b""
        if _index_digest(index, size, chunks) != digest:
            raise self._corrupt("its index does not match its hash")
        self.size: int = size
        self.digest: str = "sha256:" + digest.hex()
        if expected_digest not in (None, self.digest):
            raise self._corrupt("it is not the blob that the manifest names")
        self._entries = list(_ENTRY.iter_unpack(index))
        self._offsets = [_HEADER.size]
        for compressed_size, _, _ in self._entries:
            self._offsets.append(self._offsets[-1] + compressed_size)

    def _corrupt(self, why: str) -> CorruptData:
        return CorruptData(f"Blob {self._key} is corrupt: {why}.")

    def chunk(self, number: int, lender: BinaryIO | None = None) -> bytes:
        compressed_size, loans, digest = self._entries[number]
        size = min(CHUNK_SIZE, self.size - number * CHUNK_SIZE)
        compressed = self._store.read(self._key, self._offsets[number], compressed_size)
        try:
            # A stream reader, since it stops at the size we expect whatever the frame claims.
            body = zstandard.ZstdDecompressor().stream_reader(compressed).read(size + loans * _LOAN.size)
        except zstandard.ZstdError:
            body = b""
        if len(body) != size + loans * _LOAN.size:
            raise self._corrupt(f"chunk {number} does not decompress")
        chunk = bytearray(body[:size])
        for page, lent in _LOAN.iter_unpack(body[size:]):
            if lender and lent < MAX_LENDER_SIZE // PAGE_SIZE:
                chunk[page * PAGE_SIZE : (page + 1) * PAGE_SIZE] = _read_page(lender, lent)
        if hashlib.sha256(chunk).digest() != digest:
            raise self._corrupt(f"chunk {number} does not match its hash")
        return bytes(chunk)

    def chunks(self, lender: BinaryIO | None = None) -> Iterator[bytes]:
        return (self.chunk(number, lender) for number in range(len(self._entries)))

    def read(self, start: int, end: int) -> bytes:
        """A range within a blob that has no lender."""
        return b"".join(
            self.chunk(at // CHUNK_SIZE)[max(start - at, 0) : end - at]
            for at in range(start - start % CHUNK_SIZE, end, CHUNK_SIZE)
        )
