"""Layers that are in overlaybd format already. Each becomes a disk layer with the same blocks, and needs no VM.

Only its wrapping goes: a tar, and zfile compression. The blob store compresses layers itself, and the daemon must not
parse a stranger's bytes, as one bad block would make it retry for days and a bad length would end it.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import lz4.block
import zstandard

from hostagent.disks import lsmt
from hostagent.images.blobs import CHUNK, Blob
from hostagent.images.cache import Bulk
from hostagent.images.documents import Hasher
from hostagent.images.ordinary import check_bulk
from hostagent.images.resolved import ImageLayer
from hostagent.images.scratch import Scratch
from hostagent.images.tar import Tar
from hostagent.images.threads import exhaust, in_batches, in_thread
from hostagent.snapshots.layers import Layers
from hostagent.snapshots.manifest import Layer
from ramet.build_wire import BadImage
from ramet.config import Settings
from ramet.errors import CorruptData
from ramet.files import MIB

MAX_DISK_SIZE = 4 << 40
_ZFILE_MAGIC, _ZFILE_SPACE = b"ZFile\0\1\0", 512
# flags, index offset, number of blocks, plain size, block size, algorithm, dictionary's size, whether blocks have a CRC
_ZFILE = struct.Struct("<32xQQQQ8xIB7xIB")
_HEADER_IS_WHOLE = 1 << 3
_LZ4, _ZSTD = 1, 2
_BLOCK_SIZES = [1024 << power for power in range(2, 7)]
_EXT4_MAGIC_AT, _EXT4_MAGIC = 1080, b"\x53\xef"


def _damaged() -> BadImage:
    return BadImage("It is not a sound overlaybd layer.")


def _without_tar(blob: Blob) -> Blob:
    if blob.read(257, 5) != b"ustar":
        return blob
    tar = Tar(blob.chunks())
    member = next(iter(tar), None)
    if member is None or tar.offset + member.size > blob.size:
        raise _damaged()
    return Blob(blob.file, blob.start + tar.offset, member.size)


def _decompressor(algorithm: int, block_size: int) -> Callable[[bytes], bytes]:
    if algorithm == _LZ4:
        return lambda data: lz4.block.decompress(data, uncompressed_size=block_size)
    zstd = zstandard.ZstdDecompressor()
    # Read as a stream, since a frame may claim any size.
    return lambda data: zstd.stream_reader(data).read(block_size)


def _without_zfile(blob: Blob) -> Iterator[bytes]:
    """The CRCs are left unread: the blob's digest has been checked."""
    if blob.read(0, len(_ZFILE_MAGIC)) != _ZFILE_MAGIC:
        yield from blob.chunks()
        return
    try:
        fields = _ZFILE.unpack(blob.read(0, _ZFILE.size))
        if not fields[0] & _HEADER_IS_WHOLE:
            fields = _ZFILE.unpack(blob.read(blob.size - _ZFILE_SPACE, _ZFILE.size))
        _, index_at, count, left, block_size, algorithm, dictionary, has_crc = fields
        if block_size not in _BLOCK_SIZES or algorithm not in (_LZ4, _ZSTD) or index_at + 4 * count > blob.size:
            raise _damaged()
        decompress, at = _decompressor(algorithm, block_size), _ZFILE_SPACE + dictionary
        for part in Blob(blob.file, blob.start + index_at, 4 * count).chunks():
            for (length,) in struct.iter_unpack("<I", part):
                block = decompress(blob.read(at, min(length, CHUNK) - 4 * bool(has_crc)))
                if len(block) != min(block_size, left) or not block:
                    raise _damaged()
                at, left = at + length, left - len(block)
                yield block
    except (struct.error, lz4.block.LZ4BlockError, zstandard.ZstdError):
        raise _damaged() from None


async def _verify(blob: Blob, layer: ImageLayer) -> None:
    hasher = Hasher(layer.content)

    def steps() -> Iterator[bytes]:
        for chunk in blob.chunks():
            hasher.update(chunk)
            yield b""

    await exhaust(steps())
    if hasher.digest != layer.content:
        raise BadImage("It does not match its digest.")


async def place(
    blob: Blob, layer: ImageLayer, path: Path, below: Bulk, settings: Settings, scratch: Scratch
) -> tuple[Bulk, int]:
    """Make the file `path`. Returns how much it holds, and the MiB of its disk."""
    await _verify(blob, layer)  # An archive's has not been.
    size = 0
    with path.open("xb") as file:
        async for batch in in_batches(_without_zfile(await in_thread(lambda: _without_tar(blob)))):
            size += len(batch)
            check_bulk(below + Bulk(size=size), settings)
            scratch.require_room(len(batch))
            await in_thread(partial(file.write, batch))
    try:
        disk_size = await in_thread(lambda: lsmt.reseal(path, MAX_DISK_SIZE))
    except CorruptData:
        raise _damaged() from None
    return Bulk(size=size), -(-disk_size // MIB)


async def require_ext4(layers: Layers, chain: Sequence[Layer]) -> None:
    def magic() -> bytes:
        for start, data in lsmt.read_chain([layers.path(layer) for layer in chain]):
            if start > _EXT4_MAGIC_AT:
                break
            if isinstance(data, bytes) and (found := data[_EXT4_MAGIC_AT - start :][: len(_EXT4_MAGIC)]):
                return found
        return b""

    with layers.pin(chain):
        await layers.fetch(chain)
        if await in_thread(magic) != _EXT4_MAGIC:
            raise BadImage("The image's disk does not hold ext4, the only file system that guests boot from.")
