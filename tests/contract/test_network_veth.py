"""What only the veth uplink promises: guests outlive the agent, and the host is shared with others."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hostagent.network import namespaces
from hostagent.network.base import TAP_NAME, Slot
from hostagent.network.choice import open_network
from hostagent.network.ownership import give_tap_to
from hostagent.network.plan import Plan
from hostagent.network.unplugged import unplugged_slot
from ramet.errors import RametError, SetupError
from ramet.network_policy import NetworkPolicy
from tests import netlab
from tests.netguest import (
    OUTSIDE,
    REFUSED,
    Guest,
    ask_for,
    connected_guest,
    flows_from,
    helper,
    hub_links,
    in_hub,
    ip,
    is_gone,
    nft,
    open_slots,
    resolve,
    settings,
    until,
)
from tests.netlab import HOST_ADDRESS, INTERNET_ADDRESS, INTERNET_NAME, in_lab, tool

OTHER_ADDRESS, DENIED_ADDRESS = netlab.SPARE_ADDRESSES
RESTRICTED = NetworkPolicy(allow_internet_access=False, allow_out=(OTHER_ADDRESS, INTERNET_NAME))

AGENT = f"""
import asyncio, sys
from hostagent.network.choice import open_network
from ramet.config import Settings
from ramet.network_policy import NetworkPolicy

async def main():
    network = await open_network(Settings(uplink="veth", home="/first-home"))
    slots = [await network.acquire() for _ in range(3)]
    await network.enforce(slots[0], {RESTRICTED!r})
    print(*(f"{{slot.index}}={{slot.namespace}}" for slot in slots), flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""

VM = f"""
import fcntl, os, socket, struct, sys
assert "CapEff:\\t0000000000000000" in open("/proc/self/status").read()
tap = os.open("/dev/net/tun", os.O_RDWR)
fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH22x", b"{TAP_NAME}", 0x1002))
channel = socket.socket(fileno=0)
socket.send_fds(channel, [b"tap"], [tap])
channel.recv(1)
"""


@contextlib.contextmanager
def virtual_machine(namespace):
    """A process with no privileges that opens the tap of a namespace by name, and the guest behind it."""
    command = [tool("nsenter"), f"--net={namespace}", tool("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    ours, theirs = socket.socketpair()
    with subprocess.Popen([*command, sys.executable, "-I", "-c", VM], stdin=theirs) as process, ours:
        theirs.close()
        (tap_fd,) = socket.recv_fds(ours, 3, 1)[1]
        with contextlib.closing(Guest(Slot(0, tap_fd))) as guest:
            os.close(tap_fd)
            yield process.pid, guest


def assert_restricted(guest, *, by_name):
    assert (guest.ask(OTHER_ADDRESS), guest.ask(INTERNET_ADDRESS)) == (OUTSIDE, REFUSED)
    assert (guest.run(ask_for, INTERNET_NAME), guest.run(ask_for, "other.example")) == (by_name, "refused")
    assert guest.run(resolve, "udp") == guest.run(resolve, "tcp") == INTERNET_ADDRESS


@in_lab(netlab.PRIVATE_RESOLVER)
async def test_guests_outlive_a_killed_agent_and_the_next_adopts_them_or_clears_up():
    plan = Plan.from_settings(settings("veth"))
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        agent = stack.enter_context(subprocess.Popen([sys.executable, "-c", AGENT], **pipes))
        indexes, paths = zip(*(word.split("=") for word in agent.stdout.readline().split()), strict=True)
        first, second, third = map(int, indexes)
        for path in paths:
            await give_tap_to(os.getuid(), Path(path))
        (restricted_pid, restricted), (free_pid, free), (orphan_pid, orphan) = (
            stack.enter_context(virtual_machine(path)) for path in paths
        )
        assert_restricted(restricted, by_name="outside")
        assert orphan.ask(INTERNET_ADDRESS) == OUTSIDE
        held = stack.enter_context(free.hold(INTERNET_ADDRESS))

        its_helper = helper(agent.pid)
        agent.kill()
        agent.wait()
        await until(lambda: is_gone(its_helper))
        await until(lambda: hub_links() == {plan.link(index).name for index in (first, second, third)})
        assert_restricted(restricted, by_name="refused")
        assert (free.ask(DENIED_ADDRESS), free.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)
        assert free.ask(netlab.PRIVATE_RESOLVER) == free.ask(netlab.METADATA_ADDRESSES[0]) == REFUSED

        # As `ramet doctor` does, with whatever settings its shell has.
        rules = nft("list ruleset")
        await (await open_network(settings("veth", egress_allow=HOST_ADDRESS))).close()
        assert (nft("list ruleset"), len(hub_links())) == (rules, 3)

        network = await open_network(settings("veth", egress_deny=DENIED_ADDRESS))
        for wrong_pid in (os.getpid(), orphan_pid, 2**22 + 1):
            with pytest.raises(RametError, match="network namespace"):
                await network.adopt(first, wrong_pid, RESTRICTED)
        await network.adopt(first, restricted_pid, RESTRICTED)
        free_slot = await network.adopt(second, free_pid, NetworkPolicy())
        assert flows_from(plan.link(third).slot_address)
        await network.reclaim()
        assert plan.link(third).name not in hub_links()
        await until(lambda: not flows_from(plan.link(third).slot_address))
        assert_restricted(restricted, by_name="outside")
        assert free.ask(DENIED_ADDRESS) == REFUSED
        held.sendall(b"still here")
        assert held.recv(99) == b"still here"

        its_helper = helper()
        its_helper.kill()
        await until(lambda: not its_helper.is_running())
        await until(lambda: restricted.run(ask_for, INTERNET_NAME) == "outside")
        assert (await network.acquire()).index not in (first, second)

        assert flows_from(plan.link(second).slot_address)
        await network.release(free_slot)
        assert plan.link(second).name not in hub_links()
        assert not flows_from(plan.link(second).slot_address)
        assert flows_from(plan.link(first).slot_address)

        await network.detach()
        await network.close()
        await until(lambda: hub_links() == {plan.link(first).name})
        assert_restricted(restricted, by_name="refused")

        network = await open_network(settings("veth", address_pool="172.20.0.0/24"))
        await network.adopt(first, restricted_pid, RESTRICTED)
        await network.reclaim()
        assert_restricted(restricted, by_name="outside")
        assert "10.213." not in in_hub("cat", "/proc/net/fib_trie")
        await network.close()
        assert (hub_links(), nft("list ruleset")) == (set(), "")
    assert (open_slots(), psutil.Process().children()) == (0, [])


OPERATOR_FIREWALL = """
    flush ruleset
    table inet operator {
        chain input {
            type filter hook input priority filter; policy drop;
            iifname "lo" accept
            ct state established,related accept
        }
        chain forward {
            type filter hook forward priority filter; policy drop;
            iifname "ramet*" accept
            oifname "ramet*" ct state established,related accept
        }
    }
"""


@in_lab(netlab.LOOPBACK_RESOLVER)
async def test_two_homes_and_the_operators_firewall_share_a_host():
    nft(OPERATOR_FIREWALL)
    rules = nft("list ruleset")
    async with connected_guest("veth", egress_allow="172.16.0.0/12") as (network, guest):
        with pytest.raises(SetupError, match=r"RAMET_ADDRESS_POOL=10.213.0.0/16 overlaps .* another Ramet home"):
            await open_network(settings("veth", home="/second-home"))
        second = {"home": "/second-home", "address_pool": "172.20.0.0/24", "egress_deny": DENIED_ADDRESS}
        async with connected_guest("veth", **second) as (_, other):
            assert (guest.ask(DENIED_ADDRESS), other.ask(DENIED_ADDRESS)) == (OUTSIDE, REFUSED)
            assert other.ask(INTERNET_ADDRESS) == OUTSIDE
            link = Plan.from_settings(settings("veth", **second)).link(other.slot.index)
            assert guest.ask(link.slot_address) == guest.ask(link.hub_address) == REFUSED
        assert guest.run(resolve, "udp") == guest.run(resolve, "tcp") == INTERNET_ADDRESS

        nft(OPERATOR_FIREWALL)
        await until(lambda: "ramet_" in nft("list tables"))
        assert (guest.ask(INTERNET_ADDRESS), guest.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)
        await network.enforce(guest.slot, RESTRICTED)
        assert_restricted(guest, by_name="outside")
    assert nft("list ruleset") == rules


@in_lab()
async def test_what_the_host_lacks_is_named_and_an_unplugged_slot_needs_none_of_it():
    with pytest.raises(SetupError, match=r"RAMET_ADDRESS_POOL=10.9.1.0/24 overlaps 10.9.0.0/16 on eth0"):
        ip("address add 10.9.0.1/16 dev eth0")
        await open_network(settings("veth", address_pool="10.9.1.0/24"))
    as_user = [tool("unshare"), "--map-user=1000", "--map-group=1000", sys.executable, "-c", AGENT]
    assert "RAMET_UPLINK=veth needs root" in subprocess.run(as_user, input="", capture_output=True, text=True).stderr
    namespaces.tune({"ipv4/ip_forward": 0})
    with pytest.raises(SetupError, match=r"net\.ipv4\.ip_forward=1"):
        await open_network(settings("veth"))

    with unplugged_slot() as slot:
        await give_tap_to(os.getuid(), slot.namespace)
        with virtual_machine(slot.namespace) as (_, guest):
            assert guest.ask(INTERNET_ADDRESS, netlab.PORT, 2)[0] == "ENETUNREACH"
    assert (open_slots(), hub_links(), psutil.Process().children()) == (0, set(), [])
