"""Tells a guest at once that a connection is denied. If it only waits to read, it would never learn.

A reset counts only with the exact sequence number, which the guest alone knows. But TCP answers a stray segment with
an acknowledgement, and the firewall answers that with a fitting reset.
"""

import contextlib
import functools
import socket
import struct
from ipaddress import IPv4Address

from hostagent.network import conntrack
from hostagent.network.base import GUEST_ADDRESS
from hostagent.network.firewall import STRAY_MARK
from ramet.network_policy import Verdicts

_TCP_ACK = 0x10


def reset_denied(verdicts: Verdicts) -> None:
    """Call it in the slot's namespace, once the firewall has these verdicts."""
    permits = functools.cache(lambda address: verdicts.permits_address(IPv4Address(address)))
    with socket.socket(socket.AF_INET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.IPPROTO_RAW) as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, STRAY_MARK)
        for flow in conntrack.flows(GUEST_ADDRESS):
            # A diverted connection is the gate's to end.
            if flow.protocol == socket.IPPROTO_TCP and not flow.is_diverted and not permits(flow.destination):
                segment = _stray_segment(flow.destination, flow.destination_port, flow.source_port)
                with contextlib.suppress(OSError):  # Its queue is full. It fails at its next packet.
                    raw.sendto(segment, (GUEST_ADDRESS, 0))


def _stray_segment(source: str, source_port: int, guest_port: int) -> bytes:
    addresses = socket.inet_aton(source) + socket.inet_aton(GUEST_ADDRESS)
    tcp = struct.pack("!HHIIBBH", source_port, guest_port, 0, 0, 5 << 4, _TCP_ACK, 0)
    # The one's complement sum of 16-bit words is their sum modulo 0xFFFF.
    checksum = -int.from_bytes(addresses + struct.pack("!HH", socket.IPPROTO_TCP, 20) + tcp) % 0xFFFF
    # The kernel fills in the IP header's length, id and checksum.
    return struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_TCP) + addresses + tcp + struct.pack("!H2x", checksum)
