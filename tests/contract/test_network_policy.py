"""A sandbox's own policy on both uplinks, checked with real packets."""

import asyncio
import contextlib
import itertools
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address

import pytest

from hostagent.network import firewall
from hostagent.network.base import (
    GATEWAY_ADDRESS,
)
from ramet.network_policy import ALL_TRAFFIC, MAX_ENTRIES, NetworkPolicy
from tests import netlab
from tests.netguest import (
    OUTSIDE,
    REFUSED,
    Guest,
    ask_for,
    both_uplinks,
    connected_guest,
    helper,
    resolve,
    until,
)
from tests.netlab import HOST_ADDRESS, INTERNET_ADDRESS, INTERNET_NAME, in_lab

OTHER_ADDRESS = netlab.SPARE_ADDRESSES[0]


def only(*allowed):
    return NetworkPolicy(allow_out=allowed, deny_out=(ALL_TRAFFIC,))


def client_hello(name):
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def is_open(connection):
    connection.sendall(b"?")
    return connection.recv(1) == b"?"


def assert_reset(connection):
    """It only waits, as a client of a stream does, so the news must come by itself."""
    with connection, pytest.raises(ConnectionResetError):
        connection.recv(1)


@both_uplinks
@in_lab()
async def test_addresses_are_allowed_and_denied_as_by_e2b_and_open_connections_too(uplink):
    async with connected_guest(uplink) as (network, guest):

        async def reach(policy):
            await network.enforce(guest.slot, policy)
            return guest.ask(INTERNET_ADDRESS), guest.ask(OTHER_ADDRESS), guest.run(resolve, "udp") == INTERNET_ADDRESS

        helper().suspend()  # An unchanged policy must not need it.
        await network.enforce(guest.slot, NetworkPolicy())
        helper().resume()

        denied, kept = guest.hold(INTERNET_ADDRESS), guest.hold(OTHER_ADDRESS)
        assert await reach(NetworkPolicy(deny_out=("203.0.113.77/24", "2001:db8::/32"))) == (REFUSED, OUTSIDE, True)
        assert_reset(denied)
        assert is_open(kept)
        with contextlib.closing(Guest(await network.acquire())) as neighbour:
            assert neighbour.ask(INTERNET_ADDRESS) == OUTSIDE

        assert await reach(NetworkPolicy(allow_internet_access=False)) == (REFUSED, REFUSED, False)
        assert_reset(kept)
        assert guest.run(resolve, "tcp") == "ECONNREFUSED"
        assert await reach(only(INTERNET_ADDRESS)) == (OUTSIDE, REFUSED, False)
        assert await reach(only(INTERNET_ADDRESS, "8.8.8.8")) == (OUTSIDE, REFUSED, True)
        wider_allow = NetworkPolicy(allow_out=("203.0.113.0/24",), deny_out=(INTERNET_ADDRESS, OTHER_ADDRESS))
        assert await reach(wider_allow) == (OUTSIDE, REFUSED, True)

        for servers, expected in [((OTHER_ADDRESS,), (OUTSIDE, True)), ((), (REFUSED, False))]:
            with_domain = NetworkPolicy(allow_out=("a.test",), deny_out=(ALL_TRAFFIC,), dns_servers=servers)
            assert (await reach(with_domain))[1:] == expected

        near = (HOST_ADDRESS, netlab.PRIVATE_ADDRESSES[0], netlab.METADATA_ADDRESSES[0])
        await network.enforce(guest.slot, only(*near))
        assert [guest.ask(address) for address in near] == [REFUSED] * 3

        scattered = [str(IPv4Address("11.0.0.0") + 2 * n) for n in range(2 * MAX_ENTRIES - 1)]
        largest = NetworkPolicy(allow_out=scattered[:MAX_ENTRIES], deny_out=[*scattered[MAX_ENTRIES:], OTHER_ADDRESS])
        assert await reach(largest) == (OUTSIDE, REFUSED, True)
        assert await reach(NetworkPolicy()) == (OUTSIDE, OUTSIDE, True)

        # A change that its caller gave up on must not take effect later.
        helper().suspend()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(network.enforce(guest.slot, only()), 0.05)
        helper().resume()
        await until(lambda: guest.ask(INTERNET_ADDRESS) == OUTSIDE)


@both_uplinks
@in_lab()
async def test_domains_match_the_name_that_a_client_asks_for(uplink):
    mirror, private = netlab.PRIVATE_ADDRESSES[:2]
    closed = netlab.SPARE_ADDRESSES[1]

    def name_of(address):
        return address.replace(".", "-") + ".wild.example"

    async with connected_guest(uplink, egress_allow=mirror, egress_deny=closed) as (network, guest):
        await network.enforce(guest.slot, only("Internet.Example", "*.wild.example", OTHER_ADDRESS))
        assert guest.run(resolve, "udp") == INTERNET_ADDRESS
        for name in (INTERNET_NAME, "INTERNET.example.:80", "a.wild.example", "a.b.wild.example", name_of(mirror)):
            assert guest.run(ask_for, name) == "outside", name
        for name in ("wild.example", "sub.internet.example", "notwild.example", INTERNET_ADDRESS, ""):
            assert guest.run(ask_for, name) == "refused", name
        assert guest.run(ask_for, "any.name", OTHER_ADDRESS) == "outside"
        assert guest.ask(INTERNET_ADDRESS) == REFUSED

        # Neither the address that the guest dials nor the one that DNS gives opens anything.
        assert guest.run(ask_for, INTERNET_NAME, HOST_ADDRESS) == "outside"
        for address in (HOST_ADDRESS, private, closed, netlab.METADATA_ADDRESSES[0], "127.0.0.1", GATEWAY_ADDRESS):
            assert guest.run(ask_for, name_of(address)) == "refused", address

        for greeting in (client_hello("other.example"), b"neither TLS nor HTTP\r\n\r\n"):
            with pytest.raises(ConnectionResetError):
                guest.hold(INTERNET_ADDRESS, greeting)
        denied, kept = (guest.hold(INTERNET_ADDRESS, client_hello(name)) for name in (INTERNET_NAME, "a.wild.example"))
        await network.enforce(guest.slot, only("*.wild.example"))
        assert_reset(denied)
        assert guest.run(ask_for, INTERNET_NAME) == "refused"
        assert is_open(kept)
        await network.enforce(guest.slot, NetworkPolicy())

        payload = os.urandom(1 << 20)
        with kept, ThreadPoolExecutor(1) as writer:
            writer.submit(lambda: (kept.sendall(payload), kept.shutdown(socket.SHUT_WR)))
            assert b"".join(iter(lambda: kept.recv(65536), b"")) == payload


@pytest.mark.slow
@in_lab()
async def test_a_guest_that_hoards_connections_hinders_no_other():
    async with connected_guest("veth") as (network, hoarder):
        with contextlib.closing(Guest(await network.acquire())) as neighbour, contextlib.ExitStack() as hoard:
            for guest in (hoarder, neighbour):
                await network.enforce(guest.slot, only(INTERNET_NAME, OTHER_ADDRESS))
            hello = client_hello(INTERNET_NAME)
            with pytest.raises(ConnectionError):
                for _ in range(300):
                    hoard.enter_context(hoarder.hold(INTERNET_ADDRESS, hello))
            assert neighbour.run(ask_for, INTERNET_NAME) == "outside"
            hoard.close()
            await until(lambda: hoarder.run(ask_for, INTERNET_NAME) == "outside")

            ports = itertools.cycle(range(10_000, 60_000))
            sender = hoard.enter_context(hoarder.run(socket.socket, socket.AF_INET, socket.SOCK_DGRAM))

            async with asyncio.timeout(60):
                while hoarder.ask(OTHER_ADDRESS, netlab.PORT, 0.1)[0] != "ECONNREFUSED":
                    for port in itertools.islice(ports, 200):
                        sender.sendto(b"", (OTHER_ADDRESS, port))
                    await asyncio.sleep(0.1)  # The limit on new flows must have room for the probe.
            assert next(ports) - 10_000 > firewall.MAX_FLOWS // 2
            assert neighbour.ask(OTHER_ADDRESS) == OUTSIDE
