"""Hears of the packets that the firewall refuses, and tells the agent of them in batches."""

import asyncio
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from hostagent.network import netlink, nft
from hostagent.network.messages import Denial

BATCH_S = 0.25
PLACES_PER_BATCH = 100
"""For each slot. The rest are counted together."""
OTHERS = "others"
# From linux/netfilter/nfnetlink_log.h
_PACKET, _CONFIG = 0x400, 0x401
_COMMAND, _MODE, _THRESHOLD, _PAYLOAD = 1, 2, 5, 9
_BIND, _COPY_PACKET = 1, 2
_HEADS_BYTES = 64
_PROTOCOLS = {socket.IPPROTO_ICMP: "icmp", socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp"}


@dataclass(frozen=True)
class Packet:
    source: str
    address: str
    protocol: str
    port: int | None

    @property
    def destination(self) -> str:
        return self.address if self.port is None else f"{self.address}:{self.port}"


def listen(group: int) -> socket.socket | None:
    """In the calling thread's namespace. None if the kernel cannot log."""
    if not nft.can_log():
        return None
    listener = netlink.connect()
    settings = (
        netlink.attribute(_COMMAND, bytes([_BIND])),
        netlink.attribute(_MODE, struct.pack(">IBx", _HEADS_BYTES, _COPY_PACKET)),
        netlink.attribute(_THRESHOLD, struct.pack(">I", 1)),
    )
    listener.send(netlink.message(_CONFIG, netlink.REQUEST, b"".join(settings), group))
    listener.setblocking(False)
    return listener


def _packet(ip: bytes) -> Packet | None:
    if len(ip) < 20 or ip[0] >> 4 != 4:
        return None
    protocol, ports = _PROTOCOLS.get(ip[9], str(ip[9])), ip[4 * (ip[0] & 15) :][:4]
    port = int.from_bytes(ports[2:]) if protocol in ("tcp", "udp") and len(ports) == 4 else None
    return Packet(socket.inet_ntoa(ip[12:16]), socket.inet_ntoa(ip[16:20]), protocol, port)


def packets(listener: socket.socket) -> Iterator[Packet]:
    """Those that have come."""
    with suppress(OSError):  # There are no more, or the kernel has had to drop some.
        for _ in range(PLACES_PER_BATCH):
            for kind, body in netlink.messages(listener.recv(1 << 16)):
                if kind == _PACKET and (
                    packet := _packet(netlink.attributes(body[netlink.SUBJECT.size :]).get(_PAYLOAD, b""))
                ):
                    yield packet


class Denials:
    def __init__(self, tell: Callable[[list[Denial]], None]) -> None:
        self._tell = tell
        self._pending: dict[int, dict[tuple[str, str], Denial]] = {}

    def add(self, index: int, protocol: str, destination: str) -> None:
        if not self._pending:
            asyncio.get_running_loop().call_later(BATCH_S, self._flush)
        places, key = self._pending.setdefault(index, {}), (protocol, destination)
        key = key if key in places or len(places) < PLACES_PER_BATCH else (protocol, OTHERS)
        if key in places:
            places[key].count += 1
        else:
            places[key] = Denial(index=index, at=time.time_ns() // 1000, protocol=protocol, destination=key[1])

    def _flush(self) -> None:
        pending, self._pending = self._pending, {}
        for places in pending.values():
            self._tell(list(places.values()))
