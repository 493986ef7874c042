"""The framing of netfilter's netlink messages.

A guest decides how many flows and refusals it has, and through pyroute2 a few thousand take seconds.
"""

import socket
import struct
from collections.abc import Iterator

REQUEST = 0x1
NESTED = 0x8000
SUBJECT = struct.Struct(">BxH")
"""Begins each message's body: an address family, and a resource such as a log's group."""

_NETFILTER = 12
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")


def connect() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER)


def message(kind: int, flags: int, content: bytes, resource: int = 0) -> bytes:
    body = SUBJECT.pack(socket.AF_INET, resource) + content
    return _HEADER.pack(_HEADER.size + len(body), kind, flags, 0, 0) + body


def messages(packet: bytes) -> Iterator[tuple[int, bytes]]:
    """The kind and the body of each."""
    start = 0
    while start < len(packet):
        size, kind, *_ = _HEADER.unpack_from(packet, start)
        yield kind, packet[start + _HEADER.size : start + size]
        start += _aligned(size)


def attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value.ljust(_aligned(len(value)), b"\0")


def attributes(data: bytes) -> dict[int, bytes]:
    found, start = {}, 0
    while start < len(data):
        size, kind = _ATTRIBUTE.unpack_from(data, start)
        found[kind & ~NESTED] = data[start + _ATTRIBUTE.size : start + size]
        start += _aligned(size)
    return found


def _aligned(size: int) -> int:
    return (size + 3) & ~3
