"""The IPv4 connections that the kernel tracks in the calling thread's network namespace."""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hostagent.network import netlink
from hostagent.network.netlink import NESTED, attribute, attributes

_ERROR, _DONE, _GET, _DELETE = 2, 3, 0x101, 0x102
_DUMP = 0x300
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
        address = attribute(_SOURCE, socket.inet_aton(source))
        only = attribute(_ORIGINAL | NESTED, attribute(_ADDRESSES | NESTED, address))
        only += attribute(_FILTER | NESTED, attribute(_ORIGINAL_FLAGS, struct.pack("=I", _MATCH_SOURCE)))
    for message in _dump(only):
        flow = _flow(attributes(message))
        if source in (None, flow.source):  # Kernels before 5.8 ignore the filter.
            yield flow


def forget(source: str | None = None, only_if: Callable[[Flow], bool] = lambda _: True) -> None:
    # No answer is read: the kernel has acted when `send` returns, and complains only of a flow that ended meanwhile.
    with netlink.connect() as kernel:
        for flow in filter(only_if, flows(source)):
            kernel.send(netlink.message(_DELETE, netlink.REQUEST, flow.key))


def _flow(entry: dict[int, bytes]) -> Flow:
    original = attributes(entry[_ORIGINAL])
    addresses, protocol = attributes(original[_ADDRESSES]), attributes(original[_PROTOCOL])
    answering = attributes(attributes(entry[_REPLY])[_ADDRESSES])[_SOURCE]
    zone = attribute(_ZONE, entry[_ZONE]) if _ZONE in entry else b""
    return Flow(
        source=socket.inet_ntoa(addresses[_SOURCE]),
        destination=socket.inet_ntoa(addresses[_DESTINATION]),
        protocol=protocol[_NUMBER][0],
        source_port=int.from_bytes(protocol.get(_SOURCE_PORT, b"")),
        destination_port=int.from_bytes(protocol.get(_DESTINATION_PORT, b"")),
        is_diverted=answering != addresses[_DESTINATION],
        key=attribute(_ORIGINAL | NESTED, entry[_ORIGINAL]) + zone,
    )


def _dump(only: bytes) -> Iterator[bytes]:
    with netlink.connect() as kernel:
        kernel.send(netlink.message(_GET, netlink.REQUEST | _DUMP, only))
        while True:
            for kind, body in netlink.messages(kernel.recv(1 << 16)):
                if kind in (_ERROR, _DONE):
                    if number := -struct.unpack_from("=i", body)[0]:
                        raise OSError(number, os.strerror(number))
                    return
                yield body[netlink.SUBJECT.size :]
