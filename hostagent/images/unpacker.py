"""Makes files in a running guest, which needs no program of its own for that. images/unpacker is the other end."""

import asyncio
import errno
import os
import platform
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from hostagent.guest.client import Command, Exit, Guest, Selector
from hostagent.guest.kernel import ASSETS
from hostagent.guest.streams import GuestError, Stream
from hostagent.images.entries import Entry, Kind
from hostagent.images.threads import in_batches
from ramet.blame import Blame
from ramet.errors import GuestUnresponsive, RametError
from ramet.ids import new_id

# By number, whatever the image calls root.
ROOT = "0:0"
STALL_TIMEOUT_S = 600
PATH_MAX = 4096
# kind, flags, mode, uid, gid, major, minor, number of extended attributes, seconds, nanoseconds, size
_RECORD = struct.Struct("<8I3q")
_PIECE = struct.Struct("<qq")
_HOLE = bytes(64 * 1024)
_HOST_FAULTS = (errno.EIO, errno.EROFS)


class UnpackFailed(RametError):
    """The guest's kernel refused an entry."""

    status = 400
    code = "unpack_failed"
    blame = Blame.WORKLOAD

    def __init__(self, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.number = number

    @classmethod
    def at(cls, path: str, number: int) -> "UnpackFailed":
        return cls(f"Cannot unpack {path[:300]!r}: {os.strerror(number).lower()}.", number)


@cache
def _program() -> bytes:
    return (ASSETS / f"unpacker-{platform.machine()}").read_bytes()


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data


def _pieces(data: Iterable[bytes | int]) -> Iterator[bytes]:
    """Long runs of zeros are left out, so they become holes."""
    at = 0
    for piece in data:
        if isinstance(piece, int):
            at += piece
            continue
        for start in range(0, len(piece), len(_HOLE)):
            part = piece[start : start + len(_HOLE)]
            yield b"" if part == _HOLE else _PIECE.pack(at, len(part)) + part
            at += len(part)
    yield _PIECE.pack(0, 0)


def _records(entries: Iterable[Entry]) -> Iterator[bytes]:
    for entry in entries:
        path = "/" + entry.path.strip("/")
        target = "/" + entry.target.lstrip("/") if entry.kind == Kind.HARD_LINK else entry.target
        names = [name.encode(errors="surrogateescape") for name in (path, target)]
        if max(map(len, names)) >= PATH_MAX:
            raise UnpackFailed.at(path, errno.ENAMETOOLONG)
        if path == "/" and entry.kind not in (Kind.DIRECTORY, Kind.OPAQUE):
            raise UnpackFailed.at(path, errno.EISDIR)
        numbers = (entry.kind, entry.keep_existing, entry.mode, entry.uid, entry.gid, *entry.device, len(entry.xattrs))
        yield _RECORD.pack(*numbers, *divmod(entry.mtime_ns, 10**9), entry.size) + b"".join(map(_sized, names))
        if entry.kind == Kind.FILE:
            yield from _pieces(entry.data)
        for name, value in entry.xattrs.items():
            yield _sized(name) + _sized(value)
    yield bytes(_RECORD.size)


async def _check_end(process: Stream) -> None:
    said = b""
    async for chunk in process.chunks():
        said = (said + chunk)[: 2 * PATH_MAX]
    end = Exit.decode(await process.result())
    number, _, path = said.decode(errors="replace").partition(" ")
    if end.code == 1 and number.isascii() and number.isdigit() and len(number) < 4:
        error = UnpackFailed.at(path, int(number))
        raise RametError(f"{error} The host's disk may be full.") if error.number in _HOST_FAULTS else error
    if end.code != 0:
        raise RametError(f"The program that unpacks files ended with status {end.code}, signal {end.signal}.")


async def _feed(guest: Guest, selector: Selector, entries: Iterable[Entry], stall: asyncio.Timeout) -> None:
    try:
        # If the program has given up, its end says why.
        with suppress(GuestError), guest.stdin(selector) as stdin:
            async for batch in in_batches(_records(entries)):
                stall.reschedule(asyncio.get_running_loop().time() + STALL_TIMEOUT_S)
                await stdin.write(batch)
            await stdin.finish()
    except Exception:
        with suppress(RametError):
            await guest.close_stdin(selector)
        raise


async def unpack(guest: Guest, entries: Iterable[Entry], *, as_layer: bool = False) -> None:
    """`entries` is iterated in a thread. Links among an entry's parents are followed, and missing parents are made.

    An entry replaces what has its name, but a directory is merged with one that is there. Unless `as_layer`, that goes
    for a link to a directory too, and nothing else may replace a directory. A layer sees the disk without what is
    mounted on it, and is on the disk when this returns.
    """
    program = f"/dev/.{new_id('unpacker-')}"  # In memory, and it removes itself.
    try:
        async with asyncio.timeout(STALL_TIMEOUT_S) as stall:
            with guest.write_file(ROOT, program) as file:
                await file.write(_program())
                await file.finish()
            await guest.chmod(ROOT, program, 0o700)
            command = Command([program, "layer" if as_layer else "copy"], ROOT, {}, cwd="/", stdin=True)
            with guest.spawn(command) as process:
                await _feed(guest, Selector((await process.info()).u32()), entries, stall)
                await _check_end(process)
    except TimeoutError:
        raise GuestUnresponsive(f"The guest took no files for {STALL_TIMEOUT_S} s.") from None
