"""Builds a slot's namespace and links. Each function acts on the calling thread's network namespace.

guest ── tap ── [slot namespace] ── veth ── [hub namespace]
"""

import errno
import fcntl
import os
import socket
import struct

from pyroute2 import IPRoute, NetlinkError

from hostagent.network import namespaces, requirements
from hostagent.network.base import GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_MAC, PREFIX_LENGTH, TAP_NAME
from hostagent.network.firewall import TO_HUB
from hostagent.network.plan import Link
from ramet.errors import NoCapacity

_TUNSETIFF = 0x400454CA
_TUNSETPERSIST = 0x400454CB
_TUNSETOWNER = 0x400454CC
_IFF_TAP = 0x0002
_IFF_NO_PI = 0x1000
_NUD_PERMANENT = 0x80
_LOOPBACK_INDEX = 1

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


def enter_new_router() -> None:
    """Move the calling thread to a new namespace that forwards IPv4."""
    try:
        namespaces.enter_new_network_namespace()
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise NoCapacity(
                "The host allows no more network namespaces. Raise the sysctl user.max_net_namespaces."
            ) from error
        raise
    make_router()


def make_router() -> None:
    namespaces.tune(_ROUTER_SETTINGS)


def open_tun() -> int:
    try:
        return os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        raise requirements.tun_unavailable(error) from error


def add_tap() -> int:
    """Make the guest's tap, which lasts while the returned descriptor is open."""
    fd = open_tun()
    try:
        _attach(fd)
        with IPRoute(groups=0) as netlink:
            _connect(netlink, TAP_NAME, GATEWAY_ADDRESS, PREFIX_LENGTH, GUEST_ADDRESS, GUEST_MAC, address=GATEWAY_MAC)
    except BaseException:
        os.close(fd)
        raise
    return fd


def add_lasting_tap() -> None:
    """Make a tap that lasts as long as its namespace. Nothing holds it open, and it has no owner yet."""
    fd = add_tap()
    try:
        fcntl.ioctl(fd, _TUNSETPERSIST, 1)
    finally:
        os.close(fd)


def set_tap_owner(uid: int) -> None:
    fd = open_tun()
    try:
        _attach(fd)
        fcntl.ioctl(fd, _TUNSETOWNER, uid)
    finally:
        os.close(fd)


def _attach(tun_fd: int) -> None:
    fcntl.ioctl(tun_fd, _TUNSETIFF, struct.pack("16sH22x", TAP_NAME.encode(), _IFF_TAP | _IFF_NO_PI))


def add_link(link: Link, hub_fd: int) -> None:
    """Join a slot to the hub. The calling thread starts in the slot and ends in the hub."""
    one_queue = {"num_tx_queues": 1, "num_rx_queues": 1}  # The default is one for each of the host's CPUs.
    peer = {"ifname": link.name, "address": _HUB_MAC, "net_ns_fd": hub_fd, **one_queue}
    with IPRoute(groups=0) as netlink:
        try:
            netlink.link("add", kind="veth", ifname=TO_HUB, address=_SLOT_MAC, peer=peer, **one_queue)
        except NetlinkError as error:
            if error.code == errno.EOPNOTSUPP:
                raise requirements.veth_unavailable() from error
            raise
        netlink.link("set", index=_LOOPBACK_INDEX, state="up")  # A refusal reaches the gate's own sockets through it.
        _connect_slot_end(netlink, link)
    namespaces.enter_network_namespace(hub_fd)
    namespaces.tune({f"ipv6/conf/{link.name}/disable_ipv6": 1})
    with IPRoute(groups=0) as netlink:
        _connect(netlink, link.name, link.hub_address, 31, link.slot_address, _SLOT_MAC)


def is_linked(link: Link, slot_fd: int) -> bool:
    """Whether the hub's end of this link leads into that namespace. The calling thread starts in the hub."""
    try:
        hub_end = socket.if_nametoindex(link.name)
        namespaces.enter_network_namespace(slot_fd)
        socket.if_nametoindex(TAP_NAME)
        slot_end = socket.if_nametoindex(TO_HUB)
    except OSError:
        return False
    with IPRoute(groups=0) as netlink:
        return bool(netlink.link("get", index=slot_end)[0].get("IFLA_LINK") == hub_end)


def renumber(link: Link, hub_fd: int) -> None:
    """Give a link its addresses if it has others, from an earlier pool. The calling thread starts in the slot."""
    with IPRoute(groups=0) as netlink:
        slot_end = socket.if_nametoindex(TO_HUB)
        if netlink.get_addr(index=slot_end, address=link.slot_address):
            return
        netlink.flush_addr(index=slot_end)
        _connect_slot_end(netlink, link)
    namespaces.enter_network_namespace(hub_fd)
    with IPRoute(groups=0) as netlink:
        netlink.flush_addr(index=socket.if_nametoindex(link.name))
        _connect(netlink, link.name, link.hub_address, 31, link.slot_address, _SLOT_MAC)


def link_names(prefix: str) -> set[str]:
    return {name for _, name in socket.if_nameindex() if name.startswith(prefix)}


def remove_link(name: str) -> None:
    """Cut a slot off, even if some process still holds it."""
    with IPRoute(groups=0) as netlink:
        try:
            netlink.link("del", ifname=name)
        except NetlinkError as error:
            if error.code != errno.ENODEV:  # It went with its namespace.
                raise


def _connect_slot_end(netlink: IPRoute, link: Link) -> None:
    _connect(netlink, TO_HUB, link.slot_address, 31, link.hub_address, _HUB_MAC)
    netlink.route("add", dst="default", gateway=link.hub_address)


def _connect(netlink: IPRoute, name: str, own: str, prefix: int, peer: str, peer_mac: str, **link: str) -> None:
    ifindex = socket.if_nametoindex(name)
    netlink.link("set", index=ifindex, state="up", **link)
    netlink.addr("add", index=ifindex, address=own, prefixlen=prefix)
    # All namespaces share one neighbour table, of 1,024 entries by default. Permanent entries do not count.
    netlink.neigh("replace", ifindex=ifindex, dst=peer, lladdr=peer_mac, state=_NUD_PERMANENT)
