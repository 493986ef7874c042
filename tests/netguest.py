"""A stand-in guest for the network's contract tests, and what they look at. All of it runs inside a lab."""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from pyroute2 import Conntrack

from hostagent.network import namespaces
from hostagent.network.base import (
    GATEWAY_ADDRESS,
    GUEST_ADDRESS,
    GUEST_MAC,
    PREFIX_LENGTH,
    TAP_NAME,
)
from hostagent.network.choice import open_network
from ramet.config import Settings
from tests import netlab
from tests.netlab import ECHO_PORT, INTERNET_ADDRESS, INTERNET_NAME, PORT, tool

# A closed port would answer UDP with ECONNREFUSED, so only the firewall gives this pair.
REFUSED = ("ECONNREFUSED", "EHOSTUNREACH")
OUTSIDE = ("outside", "outside")
HOST = ("host", "host")

both_uplinks = pytest.mark.parametrize("uplink", ["slirp4netns", "veth"])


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


def resolve(protocol, name=INTERNET_NAME):
    """The address that the gateway gives, or else the error."""
    try:
        answer = exchange(protocol, GATEWAY_ADDRESS, 53, netlab.dns_query(protocol, name))
    except OSError as error:
        return errno.errorcode.get(error.errno, "silence")
    return socket.inet_ntoa(answer[-4:])


def ask_for(name, address=INTERNET_ADDRESS):
    """Who answers a request for this host on port 80, or else "refused"."""
    try:
        return exchange("tcp", address, 80, f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n".encode()).split()[-1].decode()
    except ConnectionError:
        return "refused"


def _open_tap(name):
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, 0x400454CA, struct.pack("16sH22x", name.encode(), 0x1002))  # TUNSETIFF, IFF_TAP | IFF_NO_PI
    return fd


def _open_tap_in(namespace):
    with namespace.open() as file, ThreadPoolExecutor(1) as thread:
        thread.submit(namespaces.enter_network_namespace, file.fileno()).result()
        return thread.submit(_open_tap, TAP_NAME).result()


class Guest:
    """A kernel network stack in a namespace of its own, cabled to a slot as a VM's would be."""

    def __init__(self, slot):
        self.sent, self.received = [], []
        self.slot = slot
        self._slot_fd = _open_tap_in(slot.namespace) if slot.namespace else os.dup(slot.tap_fd)
        self._thread = ThreadPoolExecutor(1, initializer=namespaces.enter_new_network_namespace)
        self._card_fd = self.run(self._boot)
        self._stop_fd = os.eventfd(0)
        self._cable = threading.Thread(target=self._carry_frames, daemon=True)
        self._cable.start()

    def run(self, function, *arguments):
        return self._thread.submit(function, *arguments).result()

    def ask(self, *arguments):
        return self.run(ask, *arguments)

    def hold(self, address, greeting=b"hello"):
        """An open connection to an echo server that has answered."""
        connection = self.run(socket.create_connection, (address, ECHO_PORT), 10)
        connection.sendall(greeting)
        assert connection.recv(len(greeting), socket.MSG_WAITALL) == greeting
        return connection

    def close(self):
        os.eventfd_write(self._stop_fd, 1)
        self._cable.join()
        for fd in (self._slot_fd, self._card_fd, self._stop_fd):
            os.close(fd)
        self._thread.shutdown()

    def _boot(self):
        fd = _open_tap("eth0")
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


def settings(uplink, **others):
    """The home only names the links and rules. Nothing is written there."""
    return Settings(**{"uplink": uplink, "home": "/first-home"} | others)


@contextlib.asynccontextmanager
async def connected_guest(uplink, **others):
    network = await open_network(settings(uplink, **others))
    try:
        with contextlib.closing(Guest(await network.acquire())) as guest:
            yield network, guest
    finally:
        await network.close()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def helper(owner=None):
    (found,) = (child for child in psutil.Process(owner).children() if "hostagent.network.helper" in child.cmdline())
    return found


def slirp(owner=None):
    return next((child for child in psutil.Process(owner).children() if child.name() == "slirp4netns"), None)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def in_hub(*command):
    """What a command prints in the namespace that the slots lead to."""
    enter = [tool("nsenter"), f"--net={uplink.cmdline()[-2]}"] if (uplink := slirp()) else []
    return subprocess.run([*enter, *command], capture_output=True, text=True, check=True).stdout


def hub_links():
    return {line.split(":")[0].strip() for line in in_hub("cat", "/proc/net/dev").splitlines() if "ramet" in line}


def flows_from(address):
    """How many connections from this address the lab's host tracks."""

    def count():
        with Conntrack() as table:
            return sum(entry.tuple_orig.saddr == address for entry in table.dump_entries())

    with ThreadPoolExecutor(1) as thread:  # pyroute2 runs an event loop of its own.
        return thread.submit(count).result()


def nft(script):
    return subprocess.run([tool("nft"), "-f", "-"], input=script, capture_output=True, text=True, check=True).stdout


def open_slots(pid="self"):
    """The taps and network namespaces that a process holds open."""
    targets = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(fd.readlink()))
    return sum(target == "/dev/net/tun" or target.startswith("net:") for target in targets)
