"""The promises of `Network`, checked with real packets. Each test runs in a lab that has no route out."""

import asyncio
import contextlib
import errno
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address
from pathlib import Path

import psutil
import pytest

from hostagent.network import hub, namespaces
from hostagent.network.base import (
    GATEWAY_ADDRESS,
    GATEWAY_MAC,
    GUEST_ADDRESS,
    GUEST_MAC,
    PREFIX_LENGTH,
    NoNetwork,
    Slot,
)
from hostagent.network.rootless import POOL_SIZE, open_network
from ramet.errors import Busy, NoCapacity, RametError, SetupError
from tests import netlab
from tests.netlab import HOST_ADDRESS, INTERNET_ADDRESS, PORT, in_lab, tool

# A closed port would answer UDP with ECONNREFUSED, so only the firewall gives this pair.
REFUSED = ("ECONNREFUSED", "EHOSTUNREACH")
OUTSIDE = ("outside", "outside")
HOST = ("host", "host")


def ip(*commands):
    subprocess.run([tool("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)


def exchange(protocol, address, port, request, timeout=10):
    with socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM) as client:
        client.settimeout(timeout)
        client.connect((address, port))
        client.send(request)
        return client.recv(65536)


def ask(address, port=PORT, timeout=10):
    """Who answers over TCP and over UDP, or else the error."""

    def over(protocol):
        try:
            return exchange(protocol, address, port, b"who?", timeout).split()[-1].decode()
        except OSError as error:
            return errno.errorcode.get(error.errno, "silence")

    return over("tcp"), over("udp")


def resolve(protocol):
    return socket.inet_ntoa(exchange(protocol, GATEWAY_ADDRESS, 53, netlab.dns_query(protocol))[-4:])


class Guest:
    """A kernel network stack in a namespace of its own, cabled to a slot as a VM's would be."""

    def __init__(self, slot):
        self.sent, self.received = [], []
        self._slot_fd = os.dup(slot.tap_fd)
        self._thread = ThreadPoolExecutor(1, initializer=namespaces.enter_new_network_namespace)
        self._card_fd = self.run(self._boot)
        self._stop_fd = os.eventfd(0)
        self._cable = threading.Thread(target=self._carry_frames, daemon=True)
        self._cable.start()

    def run(self, function, *arguments):
        return self._thread.submit(function, *arguments).result()

    def ask(self, *arguments):
        return self.run(ask, *arguments)

    def close(self):
        os.eventfd_write(self._stop_fd, 1)
        self._cable.join()
        for fd in (self._slot_fd, self._card_fd, self._stop_fd):
            os.close(fd)
        self._thread.shutdown()

    def _boot(self):
        fd = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(fd, 0x400454CA, struct.pack("16sH22x", b"eth0", 0x1002))  # TUNSETIFF, IFF_TAP | IFF_NO_PI
        ip(
            f"link set eth0 address {GUEST_MAC} up",
            f"address add {GUEST_ADDRESS}/{PREFIX_LENGTH} dev eth0",
            f"route add default via {GATEWAY_ADDRESS}",
        )
        return fd

    def _carry_frames(self):
        ends = {self._card_fd: (self._slot_fd, self.sent), self._slot_fd: (self._card_fd, self.received)}
        while self._stop_fd not in (readable := select.select([*ends, self._stop_fd], [], [])[0]):
            for fd in readable:
                other, record = ends[fd]
                record.append(os.read(fd, 65536))
                os.write(other, record[-1])


@contextlib.asynccontextmanager
async def connected_guest():
    network = await open_network("slirp4netns")
    try:
        with contextlib.closing(Guest(await network.acquire())) as guest:
            yield network, guest
    finally:
        await network.close()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def helpers(owner=None):
    """The network helper and slirp4netns, of which there must be one each."""
    children = psutil.Process(owner).children()
    (helper,) = (child for child in children if "hostagent.network.helper" in child.cmdline())
    (slirp,) = (child for child in children if child.name() == "slirp4netns")
    return helper, slirp


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def links_in_hub():
    lines = Path(f"/proc/{helpers()[0].pid}/net/dev").read_text().splitlines()
    return {line.split(":")[0].strip() for line in lines if "slot" in line}


def open_taps():
    return sum(fd.resolve() == Path("/dev/net/tun") for fd in Path("/proc/self/fd").iterdir())


def stand_in(directory, monkeypatch, name, script):
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)


@in_lab(netlab.LOOPBACK_RESOLVER)
async def test_guest_reaches_the_internet_and_a_resolver_on_loopback():
    async with connected_guest() as (network, guest):
        assert network.description == "slirp4netns"
        assert guest.ask(INTERNET_ADDRESS) == OUTSIDE
        assert guest.run(resolve, "udp") == guest.run(resolve, "tcp") == INTERNET_ADDRESS
        assert {frame[6:12].hex(":") for frame in guest.received} == {GATEWAY_MAC}
        _, slirp = helpers()
        assert {"--enable-sandbox", "--enable-seccomp"} <= set(slirp.cmdline())


@in_lab(netlab.PRIVATE_RESOLVER)
async def test_private_resolver_answers_only_through_the_gateway():
    async with connected_guest() as (_, guest):
        assert guest.run(resolve, "udp") == guest.run(resolve, "tcp") == INTERNET_ADDRESS
        assert exchange("udp", netlab.PRIVATE_RESOLVER, 53, netlab.dns_query("udp"))
        assert guest.ask(netlab.PRIVATE_RESOLVER, 53) == REFUSED


@in_lab()
async def test_guest_reaches_neither_the_host_nor_private_or_metadata_addresses():
    async with connected_guest() as (_, guest):
        for address in (*netlab.PRIVATE_ADDRESSES, *netlab.METADATA_ADDRESSES):
            assert (ask(address), guest.ask(address)) == (OUTSIDE, REFUSED), address
        assert (ask(HOST_ADDRESS), guest.ask(HOST_ADDRESS)) == (HOST, REFUSED)

        # To slirp4netns the second is the host's loopback, and the third its resolver, which is on loopback too.
        assert ask("127.0.0.1") == ask(netlab.LOOPBACK_RESOLVER) == HOST
        for address in (GATEWAY_ADDRESS, "10.0.2.2", "10.0.2.3"):
            assert guest.ask(address) == REFUSED, address

        guest.run(namespaces.tune, {"ipv4/conf/eth0/route_localnet": 1})
        assert guest.ask("127.0.0.1", PORT, 0.3) == ("silence", "silence")
        assert any(frame[30:34] == socket.inet_aton("127.0.0.1") for frame in guest.sent)


@in_lab()
async def test_slots_reach_neither_each_other_nor_the_hub():
    async with connected_guest() as (network, guest):
        slot = await network.acquire()
        with contextlib.closing(Guest(slot)) as neighbour:
            assert guest.ask(INTERNET_ADDRESS) == neighbour.ask(INTERNET_ADDRESS) == OUTSIDE
            hub_end = IPv4Address("10.128.0.0") + 2 * slot.index
            hub_addresses = Path(f"/proc/{helpers()[0].pid}/net/fib_trie").read_text().split()
            assert {str(hub_end), "10.0.2.100"} <= set(hub_addresses)
            for address in (hub_end, hub_end + 1, "10.0.2.100"):
                assert guest.ask(str(address)) == REFUSED, address

            with guest.run(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) as shout:
                shout.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                for address in ("255.255.255.255", "224.0.0.1"):
                    shout.sendto(b"anyone there?", (address, PORT))
            assert guest.ask(INTERNET_ADDRESS) == neighbour.ask(INTERNET_ADDRESS) == OUTSIDE
            assert sum(b"anyone there?" in frame for frame in guest.sent) == 2
            assert not any(b"anyone there?" in frame for frame in neighbour.received)


@in_lab()
async def test_addresses_are_refused_for_as_long_as_they_are_the_hosts():
    assigned, routed = netlab.SPARE_ADDRESSES
    async with connected_guest() as (_, guest):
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


@in_lab()
async def test_forged_sources_ip_options_and_ipv6_go_nowhere():
    def send(text, source=GUEST_ADDRESS, options=b""):
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.bind((source, 0))
            sender.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, options)
            sender.sendto(text, (INTERNET_ADDRESS, PORT))

    def greet_all_ipv6_nodes():
        ip("address add fe80::5/64 dev eth0 nodad")
        with socket.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as sender:
            sender.sendto(b"\x80" + bytes(7) + b"probe:ipv6", ("ff02::1", 0, 0, socket.if_nametoindex("eth0")))

    async with connected_guest() as (_, guest):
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


@in_lab()
async def test_slots_are_fresh_and_nothing_outlives_release_or_close():
    network = await open_network("slirp4netns")
    cancelled = [asyncio.create_task(network.acquire()) for _ in range(6)]
    await asyncio.sleep(0)
    for task in cancelled:
        task.cancel()
    outcomes = await asyncio.gather(*cancelled, return_exceptions=True)
    assert any(isinstance(outcome, asyncio.CancelledError) for outcome in outcomes)
    slots = [outcome for outcome in outcomes if not isinstance(outcome, asyncio.CancelledError)]
    slots += await asyncio.gather(*(network.acquire() for _ in range(POOL_SIZE + 6)))
    assert len({slot.index for slot in slots}) == len({slot.tap_fd for slot in slots}) == len(slots)
    assert not any(os.get_blocking(slot.tap_fd) or os.get_inheritable(slot.tap_fd) for slot in slots)

    with contextlib.closing(Guest(slots[-1])) as guest:
        assert guest.ask(INTERNET_ADDRESS) == OUTSIDE
        await asyncio.gather(*(network.release(slot) for slot in slots * 2))
        await until(lambda: network.ready_slots == len(links_in_hub()) == POOL_SIZE)
        assert "outside" not in guest.ask(INTERNET_ADDRESS, PORT, 0.2)  # though it still holds the tap
    assert open_taps() == POOL_SIZE

    late = await network.acquire()
    assert late.index not in {slot.index for slot in slots}
    await network.close()
    assert (open_taps(), psutil.Process().children()) == (0, [])
    await network.release(late)
    await network.close()
    with pytest.raises(RametError, match="closed"):
        await network.acquire()


OWNER = """
import asyncio, os, socket, sys
from hostagent.network.rootless import open_network

async def main():
    network = await open_network("auto")
    slot = await network.acquire()
    for fd in sys.argv[1:]:
        socket.send_fds(socket.socket(fileno=int(fd)), [b"tap"], [slot.tap_fd])
    print("result:", os.getuid(), network.description, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await network.close()

asyncio.run(main())
"""


@in_lab()
async def test_unprivileged_owner_gets_a_network_that_dies_with_it():
    ours, theirs = socket.socketpair()
    command = [tool("unshare"), "--map-user=1000", "--map-group=1000", sys.executable, "-c", OWNER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [theirs.fileno()]}
    with ours, theirs, subprocess.Popen([*command, str(theirs.fileno())], text=True, **pipes) as owner:
        assert owner.stdout.readline() == "result: 1000 slirp4netns\n"
        assert "CapEff:\t0000000000000000" in Path(f"/proc/{owner.pid}/status").read_text()
        processes = helpers(owner.pid)
        assert all(os.getsid(process.pid) == process.pid for process in processes)
        (tap_fd,) = socket.recv_fds(ours, 3, 1)[1]
        with contextlib.closing(Guest(Slot(0, tap_fd))) as guest:
            assert (guest.ask(INTERNET_ADDRESS), guest.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)
            assert guest.run(resolve, "udp") == INTERNET_ADDRESS
            owner.kill()
            owner.wait()
            await until(lambda: all(map(is_gone, processes)))
            # The slot loses its link only when the kernel has destroyed the hub.
            await until(lambda: guest.ask(INTERNET_ADDRESS, PORT, 0.2)[0] == "ENETUNREACH")


@in_lab()
async def test_network_recovers_from_the_death_of_either_helper(monkeypatch):
    async with connected_guest() as (network, guest):
        helper, slirp = helpers()
        slirp.kill()
        await until(lambda: not slirp.is_running())
        await until(lambda: guest.ask(INTERNET_ADDRESS, PORT, 0.5) == OUTSIDE)
        assert guest.ask(HOST_ADDRESS) == REFUSED

        helper.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(Busy, match="did not answer"):
            patch.setattr(hub, "REPLY_TIMEOUT_S", 0.1)
            for _ in range(POOL_SIZE + 1):
                await network.acquire()
        while network.ready_slots:  # One that was on its way when the helper stopped.
            await network.acquire()
        waiting = asyncio.create_task(network.acquire())
        await asyncio.sleep(0)
        _, slirp = helpers()
        helper.kill()
        with pytest.raises(Busy, match="helper stopped"):
            await waiting
        await until(lambda: is_gone(slirp))
        assert "outside" not in guest.ask(INTERNET_ADDRESS, PORT, 0.2)

        with contextlib.closing(Guest(await network.acquire())) as newcomer:
            assert (newcomer.ask(INTERNET_ADDRESS), newcomer.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)


@in_lab()
async def test_exhausted_limits_are_named_and_do_no_lasting_harm():
    async def exhaust(network, message):
        with pytest.raises(NoCapacity, match=message):
            for _ in range(POOL_SIZE + 2):
                await network.acquire()

    async with connected_guest() as (network, _):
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


@in_lab()
async def test_slirp4netns_runs_without_its_sandbox_where_that_fails(tmp_path, monkeypatch):
    script = f'case "$*" in *--enable-sandbox*) exit 1;; esac; exec {tool("slirp4netns")} "$@"'
    stand_in(tmp_path, monkeypatch, "slirp4netns", script)
    async with connected_guest() as (_, guest):
        assert (guest.ask(INTERNET_ADDRESS), guest.ask(HOST_ADDRESS)) == (OUTSIDE, REFUSED)
        assert "--enable-seccomp" in helpers()[1].cmdline()


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("user namespaces", "sysctl -w user.max_user_namespaces="),
        ("tun", "modprobe tun"),
        ("nf_tables", "modprobe -a nf_tables"),
        ("writable settings", "systempaths=unconfined"),
        ("working slirp4netns", "slirp4netns did not start (status 3: broken)"),
    ],
)
@in_lab()
async def test_auto_names_what_the_machine_lacks(lack, words, tmp_path, monkeypatch):
    match lack:
        case "user namespaces":
            Path("/proc/sys/user/max_user_namespaces").write_text("0")
        case "tun":
            subprocess.run([tool("mount"), "-t", "tmpfs", "none", "/dev/net"], check=True)
        case "nf_tables":
            stand_in(tmp_path, monkeypatch, "nft", "echo 'Protocol not supported' >&2; exit 3")
        case "writable settings":
            subprocess.run([tool("mount"), "--bind", "-o", "ro", "/proc/sys", "/proc/sys"], check=True)
        case "working slirp4netns":
            stand_in(tmp_path, monkeypatch, "slirp4netns", "echo broken >&2; exit 3")
    network = await open_network("auto")
    assert isinstance(network, NoNetwork)
    assert words in network.description
    assert psutil.Process().children() == []


@in_lab()
async def test_configured_uplink_does_not_fall_back():
    Path("/proc/sys/user/max_user_namespaces").write_text("0")
    with pytest.raises(SetupError, match=r"Cannot give sandboxes a network: user\.max_user_namespaces=0"):
        await open_network("slirp4netns")


def test_another_user_gets_a_network_or_is_told_to_open_the_tun_device():
    if reason := netlab.why_unavailable():
        pytest.skip(reason)
    if os.geteuid() != 0:
        pytest.skip("only root can become another user, and the other tests already run without root")
    nobody = [tool("unshare"), "--net", "--setuid=65534", "--setgid=65534", "/usr/bin/python3", "-c"]
    env = {"PATH": "/usr/bin:/bin", "PYTHONPATH": os.pathsep.join(path for path in sys.path if "-packages" in path)}
    options = {"env": env, "cwd": Path(__file__).parents[2], "capture_output": True, "text": True, "input": ""}
    if subprocess.run([*nobody, "import hostagent.network.rootless"], **options).returncode != 0:
        pytest.skip("another user cannot import this checkout and its dependencies with /usr/bin/python3")
    done = subprocess.run([*nobody, OWNER], **options)
    if Path("/dev/net/tun").stat().st_mode & 0o006 == 0o006:
        assert "result: 65534 slirp4netns" in done.stdout
    else:
        assert "result: 65534 none (/dev/net/tun cannot be opened (Permission denied); run `sudo chmod" in done.stdout
