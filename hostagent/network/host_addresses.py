"""Follows which IPv4 addresses lead to the host itself."""

import errno
import socket
from collections.abc import Iterator
from ipaddress import IPv4Network

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkDumpInterrupted
from pyroute2.netlink.rtnl import RTMGRP_IPV4_IFADDR, RTMGRP_IPV4_ROUTE

_LOCAL_TABLE = 255


def follow_host_addresses() -> Iterator[frozenset[IPv4Network]]:
    """Yield the addresses of this thread's network namespace now, and again whenever they differ."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as events:
        # Subscribing comes before the first reading, so that no change falls between the two.
        events.bind((0, RTMGRP_IPV4_IFADDR | RTMGRP_IPV4_ROUTE))
        known = None
        while True:
            try:
                current = _read()
            except NetlinkDumpInterrupted:
                continue  # The list changed while it was being read.
            if current != known:
                known = current
                yield current
            await_change(events)


def _read() -> frozenset[IPv4Network]:
    with IPRoute(groups=0, strict_check=True) as netlink:
        assigned = [IPv4Network(entry.get("IFA_LOCAL")) for entry in netlink.addr("dump", family=socket.AF_INET)]
        # `ip route add local` gives the host a whole range that no interface shows.
        routed = [
            IPv4Network((route.get("RTA_DST") or 0, route["dst_len"]))
            for route in netlink.route("dump", family=socket.AF_INET, table=_LOCAL_TABLE)
        ]
    return frozenset(assigned + routed)


def await_change(events: socket.socket) -> None:
    """Wait for an event and discard all that are queued. Only the fact counts, so lost events do no harm."""
    flags = 0
    while True:
        try:
            events.recv(1, flags)
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
        flags = socket.MSG_DONTWAIT
