"""Reading a layer or an upload, however it is compressed."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

import zstandard

from ramet.errors import InvalidRequest

CHUNK = 256 * 1024
_GZIP, _ZSTD = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"  # After a byte that varies.


class BadArchive(InvalidRequest):
    code = "bad_archive"


@dataclass(frozen=True)
class Blob:
    """A stretch of an open file. Any number of threads may read it."""

    file: BinaryIO
    start: int
    size: int

    @classmethod
    def whole(cls, file: BinaryIO) -> Self:
        file.flush()
        return cls(file, 0, os.fstat(file.fileno()).st_size)

    def read(self, at: int, size: int) -> bytes:
        """Less than `size` only at the end."""
        size = min(size, self.size - at)
        return os.pread(self.file.fileno(), size, self.start + at) if size > 0 and at >= 0 else b""

    def chunks(self) -> Iterator[bytes]:
        return (self.read(at, CHUNK) for at in range(0, self.size, CHUNK))

    @property
    def is_compressed(self) -> bool:
        head = self.read(0, 4)
        return head.startswith((_GZIP, _ZSTD)) or head[1:] == _ZSTD_SKIPPABLE

    def plain_chunks(self) -> Iterator[bytes]:
        """Each but the last is a whole CHUNK. The first bytes say how it is compressed, as media types often lie."""
        if not self.is_compressed:
            yield from self.chunks()
            return
        source = io.BufferedReader(_Reader(self), CHUNK)
        if self.read(0, len(_GZIP)) == _GZIP:
            plain: Any = gzip.GzipFile(fileobj=source)
        else:
            plain = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True))
        try:
            while chunk := plain.read(CHUNK):
                yield chunk
        except (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise BadArchive(f"The archive cannot be decompressed: {error}.") from None


class _Reader(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._at = blob, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._blob.read(self._at, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
