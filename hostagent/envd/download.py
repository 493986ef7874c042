"""GET /files: a file or a range of it, streamed at the pace of the slower side."""

import asyncio
import errno
import mimetypes
import posixpath
import re
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext
from typing import NamedTuple
from urllib.parse import quote

from hostagent.envd.call import Call, Json
from hostagent.envd.errors import RangeNotSatisfiable
from hostagent.envd.filesystem import tidy
from hostagent.guest.client import TO_THE_END
from hostagent.guest.frames import ProtocolError
from hostagent.guest.streams import GuestError, Stream
from ramet.errors import InvalidRequest

_RANGE = re.compile(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-(0*[1-9][0-9]{0,17}))")
_REFUSED = re.compile(r";q=0(\.0*)?$")
_TYPES = mimetypes.MimeTypes()


class Head(NamedTuple):
    status: int
    headers: dict[str, str]


class _Range(NamedTuple):
    start: int
    """From the end, if it is negative."""
    length: int


def _wanted_range(call: Call) -> _Range | None:
    """HTTP lets a server answer with the whole file, which it gets for several ranges or a condition."""
    found = _RANGE.fullmatch(call.request.headers.get("range", ""))
    if not found or "if-range" in call.request.headers:
        return None
    if found[3]:
        return _Range(-int(found[3]), TO_THE_END)
    length = int(found[2]) - int(found[1]) + 1 if found[2] else TO_THE_END
    return _Range(int(found[1]), length) if length > 0 else None


def _wants_gzip(call: Call) -> bool:
    """`gzip=True` asks for gzip alone. The list that HTTP clients send by habit is not worth the host's processors."""
    offers = call.request.headers.get("accept-encoding", "").lower().replace(" ", "").split(",")
    return {offer.partition(";")[0] for offer in offers if not _REFUSED.search(offer)} - {"identity"} == {"gzip"}


def _describe(path: str) -> dict[str, str]:
    name = posixpath.basename(path)
    kind, packed = _TYPES.guess_type("/" + name)
    return {
        "content-type": kind if kind and not packed else "application/octet-stream",
        "content-disposition": f"inline; filename*=utf-8''{quote(name, safe='')}",
        # A page from a sandbox must not run as the origin that serves it, which may be the API's.
        "content-security-policy": "sandbox",
        "x-content-type-options": "nosniff",
        "accept-ranges": "bytes",
        "vary": "Accept-Encoding",
    }


async def _exactly(file: Stream, path: str, length: int) -> AsyncIterator[bytes]:
    async for chunk in file.chunks():
        length -= len(chunk)
        if length < 0:
            raise ProtocolError("The guest sent more of a file than was asked for.")
        yield chunk
    if length:
        raise GuestError(f"{path}: it shrank while it was read")


async def _deflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    deflater = zlib.compressobj(level=1, wbits=31)
    async for chunk in chunks:
        yield await asyncio.to_thread(deflater.compress, chunk)
    yield deflater.flush()


async def download(call: Call) -> AsyncGenerator[Head | bytes]:
    """The head comes first, once the file is open."""
    is_transfer, path = call.request.method == "GET", call.request.query_params.get("path", "")
    with call.noted("download", path=path, bytes=0) if is_transfer else nullcontext({}) as noted:
        async with aclosing(_download(call, noted)) as parts:
            async for part in parts:
                yield part


async def _download(call: Call, noted: Json) -> AsyncGenerator[Head | bytes]:
    wanted = _wanted_range(call)
    start, length = wanted or (0, TO_THE_END)
    with call.guest.read_file(call.user, call.path(call.request.query_params.get("path", "")), start, length) as file:
        try:
            info = await file.info()
        except GuestError as error:
            if error.number == errno.ENXIO:
                raise InvalidRequest(f"{error.subject}: not a regular file") from None
            raise
        path, size = tidy(info.text()), info.u64()
        status, headers, chunks = 200, _describe(path), file.chunks()
        if size:
            start = max(0, size + start) if start < 0 else start
            length = min(length, size - start)
            if length <= 0:
                raise RangeNotSatisfiable(path, size)
            headers["content-length"], chunks = str(length), _exactly(file, path, length)
        if size and wanted:
            status, headers["content-range"] = 206, f"bytes {start}-{start + length - 1}/{size}"
        elif _wants_gzip(call):
            headers.pop("content-length", None)
            headers["content-encoding"], chunks = "gzip", _deflated(chunks)
        yield Head(status, headers)
        if call.request.method == "GET":
            call.sandbox.log.add("info", f"Download of {path}")
            noted["path"] = path
            async for chunk in chunks:
                noted["bytes"] += len(chunk)
                yield chunk
