"""The promises of `Network` on both uplinks, checked with real packets. Each test runs in a lab with no route out."""

import asyncio
import contextlib
import os
import resource
import socket
from pathlib import Path

import psutil
import pytest

from hostagent.network import namespaces
from hostagent.network.base import (
    GATEWAY_ADDRESS,
    GATEWAY_MAC,
    GUEST_ADDRESS,
)
from hostagent.network.choice import open_network
from hostagent.network.plan import Plan
from hostagent.network.pooled import POOL_SIZE
from hostagent.network.ranges import SLIRP_NETWORK
from ramet.errors import NoCapacity, RametError
from ramet.network_policy import ALL_TRAFFIC, NetworkPolicy
from tests import netlab
from tests.netguest import (
    HOST,
    OUTSIDE,
    REFUSED,
    Guest,
    ask,
    ask_for,
    both_uplinks,
    connected_guest,
    exchange,
    helper,
    hub_links,
    in_hub,
    ip,
    nft,
    open_slots,
    resolve,
    settings,
    until,
)
from tests.netlab import HOST_ADDRESS, INTERNET_ADDRESS, PORT, in_lab


@both_uplinks
@in_lab(netlab.LOOPBACK_RESOLVER)
async def test_guest_reaches_the_internet_and_dns_and_nothing_near_it(uplink):
    async with connected_guest(uplink) as (network, guest):
        assert network.description.startswith(uplink)
        assert guest.ask(INTERNET_ADDRESS) == OUTSIDE
        assert guest.run(resolve, "udp") == guest.run(resolve, "tcp") == INTERNET_ADDRESS
        assert {frame[6:12].hex(":") for frame in guest.received} == {GATEWAY_MAC}

        for address in (*netlab.PRIVATE_ADDRESSES, *netlab.METADATA_ADDRESSES):
            assert (ask(address), guest.ask(address)) == (OUTSIDE, REFUSED), address
        assert (ask(HOST_ADDRESS), guest.ask(HOST_ADDRESS)) == (HOST, REFUSED)

        # To slirp4netns the second is the host's loopback, and the third its resolver, which is on loopback too.
        assert ask("127.0.0.1") == ask(netlab.LOOPBACK_RESOLVER) == HOST
        for address in (GATEWAY_ADDRESS, str(SLIRP_NETWORK[2]), str(SLIRP_NETWORK[3])):
            assert guest.ask(address) == REFUSED, address

        guest.run(namespaces.tune, {"ipv4/conf/eth0/route_localnet": 1})
        assert guest.ask("127.0.0.1", PORT, 0.3) == ("silence", "silence")
        assert any(frame[30:34] == socket.inet_aton("127.0.0.1") for frame in guest.sent)

        # The host's resolver may trust loopback with more than look-ups.
        update = bytearray(netlab.dns_query("udp"))
        update[2] = 5 << 3
        assert exchange("udp", netlab.LOOPBACK_RESOLVER, 53, update)
        with pytest.raises(TimeoutError):
            guest.run(exchange, "udp", GATEWAY_ADDRESS, 53, update, 0.3)


@both_uplinks
@in_lab()
async def test_operator_opens_services_closes_others_and_names_the_resolvers(uplink):
    mirror, one_port, _, metadata_in_range, *_ = netlab.PRIVATE_ADDRESSES
    closed, closed_port = netlab.SPARE_ADDRESSES
    named_host, other_host, closed_private = "10.7.0.1", "10.7.0.2", "198.19.0.1"
    ip(f"address add {named_host}/32 dev lo", f"address add {other_host}/32 dev lo")
    chosen = {
        "egress_allow": f"10.0.0.0/8 100.64.0.0/10 169.254.0.0/16 198.18.0.0/15 {one_port}:80 {named_host}:{PORT}",
        "egress_deny": f"{closed} {closed_port}:80 {closed_private}",
        # Nothing answers at the first.
        "dns_servers": f"198.51.100.77 {netlab.PRIVATE_RESOLVER}",
    }
    async with connected_guest(uplink, **chosen) as (network, guest):
        await network.enforce(guest.slot, NetworkPolicy(allow_out=(ALL_TRAFFIC, closed)))
        assert (guest.ask(mirror), guest.ask(named_host)) == (OUTSIDE, HOST)
        assert (guest.run(ask_for, "x", one_port), guest.ask(one_port)) == ("outside", REFUSED)
        assert (guest.run(ask_for, "x", closed_port), guest.ask(closed_port)) == ("refused", OUTSIDE)
        assert guest.run(ask_for, "x", named_host) == "refused"
        neighbour = Plan.from_settings(settings(uplink)).link((await network.acquire()).index)
        in_open_ranges = (other_host, metadata_in_range, netlab.METADATA_ADDRESSES[0], str(SLIRP_NETWORK[3]))
        for address in (closed, closed_private, *in_open_ranges, neighbour.hub_address, neighbour.slot_address):
            assert guest.ask(address) == REFUSED, address

        for protocol in ("udp", "tcp"):
            assert guest.run(resolve, protocol, netlab.RESOLVER_NAME) == netlab.ROUTER_ADDRESS
        assert guest.ask(netlab.PRIVATE_RESOLVER, 53) == REFUSED

        await network.enforce(guest.slot, NetworkPolicy(allow_internet_access=False))
        assert guest.ask(mirror) == REFUSED


@both_uplinks
@in_lab()
async def test_slots_reach_neither_each_other_nor_the_hub(uplink):
    async with connected_guest(uplink) as (network, guest):
        slot = await network.acquire()
        with contextlib.closing(Guest(slot)) as neighbour:
            assert guest.ask(INTERNET_ADDRESS) == neighbour.ask(INTERNET_ADDRESS) == OUTSIDE
            link = Plan.from_settings(settings(uplink)).link(slot.index)
            assert link.hub_address in in_hub("cat", "/proc/net/fib_trie").split()
            for address in (link.hub_address, link.slot_address, SLIRP_NETWORK[100]):
                assert guest.ask(str(address)) == REFUSED, address

            with guest.run(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) as shout:
                shout.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                for address in ("255.255.255.255", "224.0.0.1"):
                    shout.sendto(b"anyone there?", (address, PORT))
            assert guest.ask(INTERNET_ADDRESS) == neighbour.ask(INTERNET_ADDRESS) == OUTSIDE
            assert sum(b"anyone there?" in frame for frame in guest.sent) == 2
            assert not any(b"anyone there?" in frame for frame in neighbour.received)


@both_uplinks
@in_lab()
async def test_addresses_are_refused_for_as_long_as_they_are_the_hosts(uplink):
    assigned, routed = netlab.SPARE_ADDRESSES
    async with connected_guest(uplink) as (_, guest):
        assert guest.ask(assigned) == guest.ask(routed) == OUTSIDE
        with guest.run(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) as old_flow:
            old_flow.settimeout(10)
            old_flow.connect((assigned, PORT))
            old_flow.send(b"who?")
            assert old_flow.recv(99) == b"outside"

            ip(f"address add {assigned}/32 dev eth0", "route add local 192.0.2.128/25 dev lo")
            assert ask(assigned) == ask(routed) == HOST
            await until(lambda: guest.ask(assigned) == guest.ask(routed) == REFUSED)
            old_flow.send(b"who?")
            with pytest.raises(OSError, match="No route to host"):
                old_flow.recv(99)

        # Changes in quick succession interrupt the helper's reading of the list.
        churn = [f"address {verb} 10.9.0.{last}/32 dev lo" for verb in ("add", "del") for last in range(250)]
        ip(*(f"address add 10.8.{third}.{last}/32 dev lo" for third in range(2) for last in range(250)), *churn * 8)
        ip(f"address del {assigned}/32 dev eth0")
        await until(lambda: guest.ask(assigned) == OUTSIDE)
        assert guest.ask(routed) == guest.ask(HOST_ADDRESS) == REFUSED


@both_uplinks
@in_lab()
async def test_forged_sources_ip_options_and_ipv6_go_nowhere(uplink):
    def send(text, source=GUEST_ADDRESS, options=b""):
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.bind((source, 0))
            sender.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, options)
            sender.sendto(text, (INTERNET_ADDRESS, PORT))

    def greet_all_ipv6_nodes():
        ip("address add fe80::5/64 dev eth0 nodad")
        with socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as sender:
            sender.sendto(b"\x80" + bytes(7) + b"probe:ipv6", ("ff02::1", 0, 0, socket.if_nametoindex("eth0")))

    async with connected_guest(uplink) as (_, guest):
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as wire:
            wire.bind(("eth0", 0))
            wire.settimeout(10)
            guest.run(ip, "address add 192.0.2.99/32 dev eth0")
            guest.run(send, b"probe:forged", "192.0.2.99")
            guest.run(send, b"probe:options", GUEST_ADDRESS, b"\1\1\1\1")
            if has_ipv6 := Path("/proc/sys/net/ipv6").exists():
                guest.run(greet_all_ipv6_nodes)
            guest.run(send, b"probe:honest")
            while b"probe:" not in (frame := wire.recv(65536)):
                pass
        assert frame.endswith(b"probe:honest")
        assert guest.ask(INTERNET_ADDRESS) == OUTSIDE
        assert sum(b"probe:" in frame for frame in guest.sent) == 3 + has_ipv6
        assert not any(frame[12:14] == b"\x86\xdd" for frame in guest.received)


@both_uplinks
@in_lab()
async def test_slots_are_fresh_and_nothing_outlives_release_or_close(uplink):
    network = await open_network(settings(uplink))
    await network.reclaim()
    cancelled = [asyncio.create_task(network.acquire()) for _ in range(6)]
    await asyncio.sleep(0)
    for task in cancelled:
        task.cancel()
    outcomes = await asyncio.gather(*cancelled, return_exceptions=True)
    assert any(isinstance(outcome, asyncio.CancelledError) for outcome in outcomes)
    slots = [outcome for outcome in outcomes if not isinstance(outcome, asyncio.CancelledError)]
    slots += await asyncio.gather(*(network.acquire() for _ in range(POOL_SIZE + 6)))
    assert len({slot.index for slot in slots}) == len({(slot.tap_fd, slot.namespace) for slot in slots}) == len(slots)
    fds = [int(slot.namespace.name) if slot.namespace else slot.tap_fd for slot in slots]
    assert not any(map(os.get_inheritable, fds))
    assert not any(os.get_blocking(slot.tap_fd) for slot in slots if slot.tap_fd)

    with contextlib.closing(Guest(slots[-1])) as guest:
        assert guest.ask(INTERNET_ADDRESS) == OUTSIDE
        await asyncio.gather(*(network.release(slot) for slot in slots * 2))
        await until(lambda: network.ready_slots == len(hub_links()) == POOL_SIZE)
        assert "outside" not in guest.ask(INTERNET_ADDRESS, PORT, 0.2)  # though it still holds the tap
    assert open_slots() == POOL_SIZE
    await until(lambda: open_slots(helper().pid) == POOL_SIZE + 1)  # and the hub

    late = await network.acquire()
    assert late.index not in {slot.index for slot in slots}
    await network.close()
    assert (open_slots(), psutil.Process().children(), hub_links(), nft("list ruleset")) == (0, [], set(), "")
    await network.release(late)
    await network.close()
    with pytest.raises(RametError, match="closed"):
        await network.acquire()


@both_uplinks
@in_lab()
async def test_exhausted_limits_are_named_and_do_no_lasting_harm(uplink):
    async def exhaust(network, message):
        with pytest.raises(NoCapacity, match=message):
            for _ in range(POOL_SIZE + 2):
                await network.acquire()

    async with connected_guest(uplink, address_pool="10.213.0.0/30") as (network, first):
        await until(lambda: network.ready_slots)
        await exhaust(network, "RAMET_ADDRESS_POOL")
        await network.release(first.slot)
        with contextlib.closing(Guest(await network.acquire())) as guest:
            await network.release(first.slot)  # It had the same index.
            assert guest.ask(INTERNET_ADDRESS) == OUTSIDE

    async with connected_guest(uplink) as (network, _):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            await exhaust(network, "file descriptors")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

        limit = Path("/proc/sys/user/max_net_namespaces")  # Each user namespace has its own.
        limit.write_text("1")
        await exhaust(network, "max_net_namespaces")
        limit.write_text("1000")
        with contextlib.closing(Guest(await network.acquire())) as guest:
            assert guest.ask(INTERNET_ADDRESS) == OUTSIDE
