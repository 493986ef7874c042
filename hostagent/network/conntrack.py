"""The IPv4 connections that the kernel tracks in the calling thread's network namespace.

This speaks netlink itself. A guest decides how many flows it has, and through pyroute2 a few thousand take seconds.
"""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

NETLINK_NETFILTER = 12

_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_FAMILY = struct.pack("B3x", socket.AF_INET)
_ERROR, _DONE, _GET, _DELETE = 2, 3, 0x101, 0x102
_REQUEST, _DUMP = 0x1, 0x300
_NESTED = 0x8000
# From linux/netfilter/nfnetlink_conntrack.h
_ORIGINAL, _REPLY, _ZONE, _FILTER = 1, 2, 18, 25
_ADDRESSES, _PROTOCOL = 1, 2
_SOURCE, _DESTINATION = 1, 2
_NUMBER, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3
_ORIGINAL_FLAGS, _MATCH_SOURCE = 1, 1


@dataclass(frozen=True)
class Flow:
    source: str
    destination: str
    protocol: int
    source_port: int
    destination_port: int
    is_diverted: bool
    """NAT has given it another destination."""
    key: bytes


def flows(source: str | None = None) -> Iterator[Flow]:
    """With a source, the kernel does the choosing, which is far quicker on a busy host."""
    only = b""
    if source:
        address = _attribute(_SOURCE, socket.inet_aton(source))
        only = _attribute(_ORIGINAL | _NESTED, _attribute(_ADDRESSES | _NESTED, address))
        only += _attribute(_FILTER | _NESTED, _attribute(_ORIGINAL_FLAGS, struct.pack("=I", _MATCH_SOURCE)))
    for message in _dump(only):
        flow = _flow(_attributes(message))
        if source in (None, flow.source):  # Kernels before 5.8 ignore the filter.
            yield flow


def forget(source: str | None = None, only_if: Callable[[Flow], bool] = lambda _: True) -> None:
    # No answer is read: the kernel has acted when `send` returns, and complains only of a flow that ended meanwhile.
    with _netlink() as netlink:
        for flow in filter(only_if, flows(source)):
            netlink.send(_message(_DELETE, _REQUEST, flow.key))


def _flow(entry: dict[int, bytes]) -> Flow:
    original = _attributes(entry[_ORIGINAL])
    addresses, protocol = _attributes(original[_ADDRESSES]), _attributes(original[_PROTOCOL])
    answering = _attributes(_attributes(entry[_REPLY])[_ADDRESSES])[_SOURCE]
    zone = _attribute(_ZONE, entry[_ZONE]) if _ZONE in entry else b""
    return Flow(
        source=socket.inet_ntoa(addresses[_SOURCE]),
        destination=socket.inet_ntoa(addresses[_DESTINATION]),
        protocol=protocol[_NUMBER][0],
        source_port=int.from_bytes(protocol.get(_SOURCE_PORT, b"")),
        destination_port=int.from_bytes(protocol.get(_DESTINATION_PORT, b"")),
        is_diverted=answering != addresses[_DESTINATION],
        key=_attribute(_ORIGINAL | _NESTED, entry[_ORIGINAL]) + zone,
    )


def _dump(attributes: bytes) -> Iterator[bytes]:
    with _netlink() as netlink:
        netlink.send(_message(_GET, _REQUEST | _DUMP, attributes))
        while True:
            packet, start = netlink.recv(1 << 16), 0
            while start < len(packet):
                size, kind, *_ = _HEADER.unpack_from(packet, start)
                body = packet[start + _HEADER.size : start + size]
                if kind in (_ERROR, _DONE):
                    if number := -struct.unpack_from("=i", body)[0]:
                        raise OSError(number, os.strerror(number))
                    return
                yield body[len(_FAMILY) :]
                start += _aligned(size)


def _netlink() -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)


def _message(kind: int, flags: int, attributes: bytes) -> bytes:
    return _HEADER.pack(_HEADER.size + len(_FAMILY) + len(attributes), kind, flags, 0, 0) + _FAMILY + attributes


def _attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value.ljust(_aligned(len(value)), b"\0")


def _attributes(data: bytes) -> dict[int, bytes]:
    found, start = {}, 0
    while start < len(data):
        size, kind = _ATTRIBUTE.unpack_from(data, start)
        found[kind & ~_NESTED] = data[start + _ATTRIBUTE.size : start + size]
        start += _aligned(size)
    return found


def _aligned(size: int) -> int:
    return (size + 3) & ~3
