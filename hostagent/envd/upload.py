"""POST /files: uploads, streamed at the pace of the slower side."""

import asyncio
import posixpath
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import ExitStack

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from hostagent.envd.call import Call, Json
from hostagent.envd.filesystem import tidy
from hostagent.guest.streams import Stream
from ramet.errors import InvalidRequest, OverLimit, Unsupported

# E2B's limits, which follow from where metadata is kept: in extended attributes whose names start with "user.e2b.".
MAX_KEY_BYTES, MAX_METADATA_BYTES, _KEY_PREFIX_BYTES = 246, 4096, 9
_METADATA_HEADER = "x-metadata-"
MAX_PART_HEADER_BYTES = 16 * 1024
_INFLATE_STEP = 256 * 1024
_FILENAME = re.compile(rb'filename="((?:[^"\\]|\\.)*)"')
_IS_FILE = re.compile(rb'filename=|name="?file\b')

# A path starts a file, bytes belong to the last one, and None ends it.
Piece = str | bytes | None


async def _inflated(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(wbits=31)
    try:
        async for rest in body:
            while rest:
                if inflater.eof:
                    inflater = zlib.decompressobj(wbits=31)
                yield await asyncio.to_thread(inflater.decompress, rest, _INFLATE_STEP)
                rest = inflater.unused_data or inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise InvalidRequest(f"The body is not valid gzip: {error}.") from None
    if not inflater.eof:
        raise InvalidRequest("The gzip body is cut short.")


async def _single(body: AsyncIterator[bytes], path: str) -> AsyncIterator[Piece]:
    yield path
    async for chunk in body:
        yield chunk
    yield None


def _filename(headers: bytes) -> str:
    """It holds the whole path, which the usual parsers would cut down to its last part."""
    found = _FILENAME.search(headers)
    name = re.sub(rb"\\(.)", rb"\1", found[1]) if found else b""
    return re.sub(rb"%(22|[01][0-9A-F])", lambda code: bytes.fromhex(code[1].decode()), name).decode(errors="replace")


async def _multipart(body: AsyncIterator[bytes], boundary: bytes, path: str) -> AsyncIterator[Piece]:
    pieces: list[Piece] = []
    headers = bytearray()
    ended: list[bool] = []

    def on_header_value(data: bytes, start: int, end: int) -> None:
        headers.extend(data[start:end])
        if len(headers) > MAX_PART_HEADER_BYTES:
            raise InvalidRequest(f"A part's headers are over {MAX_PART_HEADER_BYTES} bytes.")

    def on_headers_finished() -> None:
        # A browser's form may have other fields.
        if _IS_FILE.search(headers):
            pieces.append(path or _filename(bytes(headers)))

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": headers.clear,
                "on_header_value": on_header_value,
                "on_headers_finished": on_headers_finished,
                "on_part_data": lambda data, start, end: pieces.append(data[start:end]),
                "on_part_end": lambda: pieces.append(None),
                "on_end": lambda: ended.append(True),
            },
        )
        async for chunk in body:
            parser.write(chunk)
            for piece in pieces:
                yield piece
            pieces.clear()
    except FormParserError as error:
        raise InvalidRequest(f"The multipart body is malformed: {error}.") from None
    if not ended:
        raise InvalidRequest("The multipart body is cut short.")


def _metadata(call: Call) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for header, value in call.request.headers.items():
        if header.startswith(_METADATA_HEADER):
            key = header.removeprefix(_METADATA_HEADER)
            if not 0 < len(key) <= MAX_KEY_BYTES:
                raise InvalidRequest(f"A metadata key must have 1 to {MAX_KEY_BYTES} characters.")
            if not (value.isascii() and value.isprintable()):
                raise InvalidRequest(f"The metadata under {key} is not printable ASCII.")
            metadata.setdefault(key, value)
    if sum(_KEY_PREFIX_BYTES + len(key) + len(value) for key, value in metadata.items()) > MAX_METADATA_BYTES:
        raise InvalidRequest(f"The metadata is over {MAX_METADATA_BYTES} bytes, which is all that a file can hold.")
    return metadata


def _pieces(call: Call) -> AsyncIterator[Piece]:
    headers, path = call.request.headers, call.request.query_params.get("path", "")
    encoding = headers.get("content-encoding", "identity")
    if encoding not in ("identity", "gzip"):
        raise Unsupported.feature(f"the content encoding {encoding}")
    body: AsyncIterator[bytes] = call.request.stream()
    body = _inflated(body) if encoding == "gzip" else body
    content_type, options = parse_options_header(headers.get("content-type"))
    if content_type == b"application/octet-stream":
        return _single(body, path)
    if content_type == b"multipart/form-data" and options.get(b"boundary"):
        return _multipart(body, options[b"boundary"], path)
    raise InvalidRequest("An upload must be multipart/form-data or application/octet-stream.")


async def upload(call: Call) -> list[Json]:
    written: dict[str, Json] = {}
    file: Stream | None = None
    name, metadata, max_files = "", _metadata(call), call.limits.max_upload_files
    with ExitStack() as current:
        async for piece in _pieces(call):
            if isinstance(piece, str):
                name = piece
                if not name:
                    raise InvalidRequest("The upload names no path.")
                if name in written:
                    raise InvalidRequest(f"The upload names {name} twice.")
                if len(written) >= max_files:
                    raise OverLimit(f"The upload has more than {max_files} files (RAMET_MAX_UPLOAD_FILES).")
                noted = current.enter_context(call.noted("upload", path=name, bytes=0))
                file = current.enter_context(call.guest.write_file(call.user, call.path(name), metadata))
            elif file and piece is not None:
                await file.write(piece)
                noted["bytes"] += len(piece)
            elif file:
                await file.finish()
                path = noted["path"] = tidy((await file.info()).text())
                written[name] = {"name": posixpath.basename(path), "type": "file", "path": path}
                written[name] |= {"metadata": metadata} if metadata else {}
                call.sandbox.log.add("info", f"Upload of {path}")
                current.close()
                file = None
    if not written:
        raise InvalidRequest("The upload holds no file.")
    return list(written.values())
