"""Frames and fields of the guest protocol. docs/guest-protocol.md describes them; images/guestd is the other end."""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from ramet.blame import Blame
from ramet.errors import InvalidRequest, RametError

VERSION = 1
MAGIC = b"RMT1"
SEAL = 0xA5C3F00D5A3C0FF1
MAX_PAYLOAD = 64 * 1024
MAX_REQUEST = 4 * 1024 * 1024
WINDOW = 256 * 1024
DATA_OVERHEAD = 32

_HEADER = struct.Struct("<4sBBxxIIQQ")
_TRAILER = struct.Struct("<Q")
FRAMING = _HEADER.size + _TRAILER.size
# Completes a frame that was torn at any byte, so that the guest reads what follows from its start.
PADDING = bytes(MAX_PAYLOAD + FRAMING)


class ProtocolError(RametError):
    """The guest sent something that guestd never would. Root in the guest can bring that about."""

    code = "guest_protocol"
    blame = Blame.UNKNOWN


class Kind(IntEnum):
    HELLO = 1
    WELCOME = 2
    ACK = 3
    OPEN_PART = 4
    OPEN = 5
    INFO = 6
    DATA = 7
    CREDIT = 8
    END_OF_DATA = 9
    DONE = 10
    CANCEL = 11


class Frame(NamedTuple):
    kind: int
    stream: int = 0
    payload: bytes = b""
    channel: int = 0
    sequence: int = 0
    ack: int = 0


def _trailer(kind: int, sequence: int, session: int) -> int:
    return SEAL if kind in (Kind.HELLO, Kind.WELCOME) else SEAL ^ session ^ sequence


def encode(frame: Frame, session: int) -> bytes:
    header = _HEADER.pack(MAGIC, frame.kind, frame.channel, frame.stream, len(frame.payload), frame.sequence, frame.ack)
    return b"".join((header, frame.payload, _TRAILER.pack(_trailer(frame.kind, frame.sequence, session))))


class Decoder:
    """Turns the bytes of one connection into frames."""

    def __init__(self, session: int) -> None:
        self._session = session
        self._buffer = bytearray()
        self._awaited: bytes | None = None

    def skip_to_welcome(self, epoch: int) -> None:
        """Drop everything before the WELCOME that quotes `epoch`. It is random, so no older bytes can hold it."""
        self._awaited = u64(epoch)

    def feed(self, data: bytes) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        if self._awaited is not None:
            found = buffer.find(self._awaited, _HEADER.size)
            if found < 0:
                del buffer[:-FRAMING]
                return
            del buffer[: found - _HEADER.size]
            self._awaited = None
        while len(buffer) >= _HEADER.size:
            magic, kind, channel, stream, size, sequence, ack = _HEADER.unpack_from(buffer)
            if magic != MAGIC or size > MAX_PAYLOAD:
                raise ProtocolError("a frame has a bad header")
            end = _HEADER.size + size
            if len(buffer) < end + _TRAILER.size:
                return
            if _TRAILER.unpack_from(buffer, end)[0] != _trailer(kind, sequence, self._session):
                raise ProtocolError("a frame has a bad trailer")
            payload = bytes(memoryview(buffer)[_HEADER.size : end])
            del buffer[: end + _TRAILER.size]
            yield Frame(kind, stream, payload, channel, sequence, ack)


def u32(value: int) -> bytes:
    return value.to_bytes(4, "little")


def u64(value: int) -> bytes:
    return value.to_bytes(8, "little")


def text(value: str) -> bytes:
    if "\0" in value:
        raise InvalidRequest("A path, a name, an argument or a variable holds a NUL character.")
    encoded = value.encode(errors="replace")
    return u32(len(encoded)) + encoded + b"\0"


def texts(values: Sequence[str]) -> bytes:
    return u32(len(values)) + b"".join(map(text, values))


class Fields:
    """Reads the fields of a message that a guest sent."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def _take(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            raise ProtocolError("a message from the guest is cut short")
        self._at += size
        return self._data[self._at - size : self._at]

    def u32(self) -> int:
        return int.from_bytes(self._take(4), "little")

    def u64(self) -> int:
        return int.from_bytes(self._take(8), "little")

    def text(self) -> str:
        return self._take(self.u32() + 1)[:-1].decode(errors="replace")
