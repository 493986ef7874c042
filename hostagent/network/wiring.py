"""Builds the hub and its slots. Runs in the helper process, as root of its user namespace.

    guest ── tap ── [slot namespace] ── veth ── [hub namespace] ── uplink

Nothing but the tap's file descriptor holds a slot's namespace, so the kernel removes a slot when that is closed.
"""

import errno
import fcntl
import os
import socket
import struct
from dataclasses import dataclass
from ipaddress import IPv4Address

from pyroute2 import IPRoute, NetlinkError

from hostagent.network import namespaces, requirements
from hostagent.network.base import GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH
from hostagent.network.firewall import TAP, TO_HUB, Firewall
from ramet.errors import NoCapacity

_TUNSETIFF = 0x400454CA
_IFF_TAP = 0x0002
_IFF_NO_PI = 0x1000
_NUD_PERMANENT = 0x80

# Slot n has the nth /31 of 10.128.0.0/9, which has room for messages.SLOT_INDEXES of them.
_FIRST_LINK_ADDRESS = IPv4Address("10.128.0.0")
_HUB_MAC = "02:fc:00:00:01:01"
_SLOT_MAC = "02:fc:00:00:01:02"

# A new namespace starts with a copy of the host's IPv4 settings, so none that matters is left to its default.
_ROUTER_SETTINGS = {
    "ipv6/conf/default/disable_ipv6": 1,
    "ipv4/ip_forward": 1,
    # Strict source checks also cover ARP, with which a guest could fill the neighbour table that the host shares.
    "ipv4/conf/all/rp_filter": 1,
    "ipv4/conf/default/rp_filter": 1,
    # Otherwise only about one refusal a second is sent, and the other packets vanish.
    "ipv4/icmp_ratemask": 0,
}


@dataclass(frozen=True)
class _Link:
    """The veth pair between the hub and one slot."""

    index: int

    @property
    def name(self) -> str:
        """Of the hub's end."""
        return f"slot{self.index}"

    @property
    def hub_address(self) -> str:
        return str(_FIRST_LINK_ADDRESS + 2 * self.index)

    @property
    def slot_address(self) -> str:
        return str(_FIRST_LINK_ADDRESS + 2 * self.index + 1)


class Wiring:
    """Turns the calling thread's new network namespace into the hub. Call its methods from threads in there."""

    def __init__(self, firewall: Firewall) -> None:
        self._firewall = firewall
        self._hub_fd = namespaces.open_network_namespace()
        os.close(_open_tun())  # The uplink needs it first, and would explain its absence less well.
        namespaces.tune(_ROUTER_SETTINGS)
        firewall.guard_hub()

    def add_slot(self, index: int) -> int:
        """Return the tap of a new slot. A failure leaves nothing, since nothing holds the namespace."""
        link = _Link(index)
        enter_slot_namespace()
        try:
            self._firewall.guard_slot()
            tap_fd = _open_tun()
            try:
                fcntl.ioctl(tap_fd, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _IFF_TAP | _IFF_NO_PI))
                self._wire_slot_side(link)
                namespaces.enter_network_namespace(self._hub_fd)
                with IPRoute(groups=0) as netlink:
                    _connect(netlink, link.name, link.hub_address, 31, link.slot_address, _SLOT_MAC)
            except BaseException:
                os.close(tap_fd)
                raise
        finally:
            namespaces.enter_network_namespace(self._hub_fd)
        return tap_fd

    def unplug_slot(self, index: int) -> None:
        """Cut a slot off, even if some process still holds its tap."""
        with IPRoute(groups=0) as netlink:
            try:
                netlink.link("del", ifname=_Link(index).name)
            except NetlinkError as error:
                if error.code != errno.ENODEV:  # It went with its namespace.
                    raise

    def _wire_slot_side(self, link: _Link) -> None:
        one_queue = {"num_tx_queues": 1, "num_rx_queues": 1}  # The default is one for each of the host's CPUs.
        peer = {"ifname": link.name, "address": _HUB_MAC, "net_ns_fd": self._hub_fd, **one_queue}
        with IPRoute(groups=0) as netlink:
            try:
                netlink.link("add", kind="veth", ifname=TO_HUB, address=_SLOT_MAC, peer=peer, **one_queue)
            except NetlinkError as error:
                if error.code == errno.EOPNOTSUPP:
                    raise requirements.veth_unavailable() from error
                raise
            _connect(netlink, TO_HUB, link.slot_address, 31, link.hub_address, _HUB_MAC)
            netlink.route("add", dst="default", gateway=link.hub_address)
            _connect(netlink, TAP, GATEWAY_ADDRESS, PREFIX_LENGTH, GUEST_ADDRESS, GUEST_MAC, address=GATEWAY_MAC)


def _connect(netlink: IPRoute, name: str, own: str, prefix: int, peer: str, peer_mac: str, **link: str) -> None:
    ifindex = socket.if_nametoindex(name)
    netlink.link("set", index=ifindex, state="up", **link)
    netlink.addr("add", index=ifindex, address=own, prefixlen=prefix)
    # All namespaces share one neighbour table, of 1,024 entries by default. Permanent entries do not count.
    netlink.neigh("replace", ifindex=ifindex, dst=peer, lladdr=peer_mac, state=_NUD_PERMANENT)


def enter_slot_namespace() -> None:
    try:
        namespaces.enter_new_network_namespace()
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise NoCapacity(
                "The host allows no more network namespaces. Raise the sysctl user.max_net_namespaces."
            ) from error
        raise
    namespaces.tune(_ROUTER_SETTINGS)


def netlink_socket() -> IPRoute:
    return IPRoute(groups=0)


def add_lasting_tap() -> None:
    fd = _open_tun()
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _IFF_TAP | _IFF_NO_PI))
        fcntl.ioctl(fd, 0x400454CB, 1)
    finally:
        os.close(fd)


def connect_tap(netlink: IPRoute) -> None:
    _connect(netlink, TAP, GATEWAY_ADDRESS, PREFIX_LENGTH, GUEST_ADDRESS, GUEST_MAC, address=GATEWAY_MAC)


def _open_tun() -> int:
    try:
        return os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        raise requirements.tun_unavailable(error) from error
