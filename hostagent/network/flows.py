"""The connections that the kernel tracks in the calling thread's network namespace."""

import contextlib
import errno
import functools
import socket
import struct
from collections.abc import Callable
from ipaddress import IPv4Address

from pyroute2 import Conntrack, NetlinkError
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from hostagent.network.base import GUEST_ADDRESS
from hostagent.network.firewall import STRAY_MARK
from ramet.network_policy import Verdicts

_TCP_ACK = 0x10


def forget_from(address: str) -> None:
    _forget(NFCTAttrTuple(saddr=address), lambda _: True)


def forget_where(is_stale: Callable[[str], bool]) -> None:
    """Judge every flow by its source address. Slow on a busy host, where `forget_from` lets the kernel choose."""
    _forget(None, is_stale)


def _forget(like: NFCTAttrTuple | None, is_stale: Callable[[str], bool]) -> None:
    with Conntrack() as table:
        for flow in [entry.tuple_orig for entry in table.dump_entries(tuple_orig=like)]:
            try:
                if is_stale(flow.saddr):
                    table.entry("del", tuple_orig=flow)
            except NetlinkError as error:
                if error.code != errno.ENOENT:  # It ended meanwhile.
                    raise


def reset_denied(verdicts: Verdicts) -> None:
    """Make the guest learn now that a connection is denied. If it only waits to read, it never would.

    A reset counts only with the exact sequence number, which the guest alone knows. But TCP answers a stray segment
    with an acknowledgement, and the firewall answers that with a fitting reset.
    """
    permits = functools.cache(lambda address: verdicts.permits_address(IPv4Address(address)))
    with Conntrack() as table:
        entries = list(table.dump_entries(tuple_orig=NFCTAttrTuple(saddr=GUEST_ADDRESS, proto=socket.IPPROTO_TCP)))
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        raw.setblocking(False)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, STRAY_MARK)
        for entry in entries:
            flow = entry.tuple_orig
            # A diverted connection is the gate's to end.
            if entry.tuple_reply.saddr == flow.daddr and not permits(flow.daddr):
                with contextlib.suppress(OSError):  # A guest that reads nothing fails at its next packet.
                    raw.sendto(_stray_segment(flow.daddr, flow.dport, flow.sport), (GUEST_ADDRESS, 0))


def _stray_segment(source: str, source_port: int, guest_port: int) -> bytes:
    addresses = socket.inet_aton(source) + socket.inet_aton(GUEST_ADDRESS)
    tcp = struct.pack("!HHIIBBH", source_port, guest_port, 0, 0, 5 << 4, _TCP_ACK, 0)
    # The one's complement sum of 16-bit words is their sum modulo 0xFFFF.
    checksum = -int.from_bytes(addresses + struct.pack("!HH", socket.IPPROTO_TCP, 20) + tcp) % 0xFFFF
    # The kernel fills in the IP header's length, id and checksum.
    return struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_TCP) + addresses + tcp + struct.pack("!H2x", checksum)
