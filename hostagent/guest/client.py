"""guestd's operations, as typed calls."""

import ipaddress
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from hostagent.guest.frames import Fields, text, texts, u32, u64
from hostagent.guest.streams import Stream, Streams
from hostagent.network.base import GUEST_ADDRESS
from ramet.errors import InvalidRequest

MAX_LISTING_BYTES = 32 * 1024 * 1024
ENTROPY_BYTES = 32


class Op(IntEnum):
    PING = 1
    WAKE = 2
    FREEZE = 3
    SYNC = 4
    NETWORK = 5
    METRICS = 6
    DIAL = 7
    SPAWN = 10
    ATTACH = 11
    PROCESSES = 12
    SIGNAL = 13
    STDIN = 14
    CLOSE_STDIN = 15
    STAT = 20
    LIST = 21
    MKDIR = 22
    MOVE = 23
    REMOVE = 24
    READ = 25
    WRITE = 26
    CHMOD = 27


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    user: str
    envs: Mapping[str, str]
    cwd: str = ""
    """Relative to the user's home."""
    stdin: bool = False
    timeout_ms: int = 0
    tag: str = ""
    note: str = ""
    """Kept by the guest and given back in listings, so that it outlives this agent and follows a fork."""


@dataclass(frozen=True)
class Selector:
    pid: int = 0
    tag: str = ""

    def encode(self) -> bytes:
        return u32(self.pid) + text(self.tag)


@dataclass(frozen=True)
class Process:
    pid: int
    tag: str
    note: str


@dataclass(frozen=True)
class Exit:
    code: int | None
    signal: int | None
    timed_out: bool

    @classmethod
    def decode(cls, fields: Fields) -> Self:
        status, timed_out = fields.u32() & 0xFFFF, bool(fields.u32())
        if os.WIFEXITED(status):
            return cls(os.WEXITSTATUS(status), None, False)
        return cls(None, os.WTERMSIG(status), timed_out)


@dataclass(frozen=True)
class Entry:
    path: str
    mode: int
    followed_mode: int
    """The mode of what a link leads to, or 0 if it leads nowhere."""
    size: int
    modified_s: int
    modified_ns: int
    owner: str
    group: str
    target: str

    @classmethod
    def decode(cls, f: Fields) -> Self:
        return cls(f.text(), f.u32(), f.u32(), f.u64(), f.u64(), f.u32(), f.text(), f.text(), f.text())


@dataclass(frozen=True)
class Metrics:
    """Ticks of all processors since boot, and bytes. They are the guest's word, and may be anything."""

    cpu_busy: int
    cpu_total: int
    memory_total: int
    memory_used: int
    memory_cache: int
    disk_total: int
    disk_used: int


class Guest(Streams):
    """Relative paths start at the user's home. What fails in the guest raises GuestError."""

    def _start(self, op: Op, *fields: bytes) -> Stream:
        return self.open(b"".join((u32(op), *fields)))

    async def _call(self, op: Op, *fields: bytes) -> Fields:
        with self._start(op, *fields) as stream:
            return await stream.result()

    async def _collect(self, op: Op, *fields: bytes) -> Fields:
        listing = bytearray()
        with self._start(op, *fields) as stream:
            async for chunk in stream.chunks():
                listing += chunk
                if len(listing) > MAX_LISTING_BYTES:
                    raise InvalidRequest(f"The listing is over {MAX_LISTING_BYTES} bytes. Ask for less at a time.")
        return Fields(bytes(listing))

    async def ping(self) -> None:
        await self._call(Op.PING)

    async def freeze(self) -> None:
        """Stop the workload, and hold the link until `wake`. The answer proves that no frame is on its way in."""
        with self._start(Op.FREEZE) as stream:
            self.link.hold()
            await stream.result()

    async def wake(self, hostname: str = "") -> None:
        """Step the clock, reseed the kernel's generator, set the host name, and only then thaw the workload."""
        self.link.release()
        await self._call(Op.WAKE, u64(time.time_ns()), os.urandom(ENTROPY_BYTES), text(hostname))

    async def sync(self) -> None:
        await self._call(Op.SYNC)

    async def set_network(self, address: ipaddress.IPv4Interface, gateway: str) -> None:
        await self._call(Op.NETWORK, text(str(address.ip)), text(str(address.netmask)), text(gateway))

    async def metrics(self) -> Metrics:
        f = await self._call(Op.METRICS)
        return Metrics(f.u64(), f.u64(), f.u64(), f.u64(), f.u64(), f.u64(), f.u64())

    def dial(self, port: int, *, loopback: bool) -> Stream:
        """A TCP connection to a server in the guest. The stream's info says that it is made.

        `read` gives None when the server has finished sending, and `end_input` tells it the same. Leaving the stream
        closes the connection at once, so `finish` first if what was written last must arrive.
        """
        return self.dial_first(port, [GUEST_ADDRESS, "127.0.0.1", "::1"] if loopback else [GUEST_ADDRESS])

    def dial_first(self, port: int, addresses: Sequence[str]) -> Stream:
        """Like `dial`, to the first of `addresses` that accepts. If none does, the error is ECONNREFUSED."""
        if not 0 < port < 1 << 16:
            raise InvalidRequest(f"{port} is not a port: ports run from 1 to 65535.")
        return self._start(Op.DIAL, u32(port), texts(addresses))

    def spawn(self, command: Command) -> Stream:
        """The stream's info is the pid, its data the output (1 is stdout, 2 stderr), and its result an Exit."""
        return self._start(
            Op.SPAWN,
            *map(text, (command.user, command.cwd, command.tag, command.note)),
            u32(command.stdin),
            u64(command.timeout_ms),
            texts(command.arguments),
            texts([f"{name}={value}" for name, value in command.envs.items()]),
        )

    async def run_quietly(self, command: Command) -> Exit:
        with self.spawn(command) as stream:
            async for _ in stream.chunks():
                pass
            return Exit.decode(await stream.result())

    def attach(self, selector: Selector) -> Stream:
        """Like `spawn`, starting with the last of the output that nobody has heard."""
        return self._start(Op.ATTACH, selector.encode())

    async def processes(self) -> list[Process]:
        fields, found = await self._collect(Op.PROCESSES), []
        while fields:
            found.append(Process(fields.u32(), fields.text(), fields.text()))
        return found

    async def signal(self, selector: Selector, number: int) -> None:
        await self._call(Op.SIGNAL, u32(number), selector.encode())

    def stdin(self, selector: Selector) -> Stream:
        return self._start(Op.STDIN, selector.encode())

    async def close_stdin(self, selector: Selector) -> None:
        await self._call(Op.CLOSE_STDIN, selector.encode())

    async def stat(self, user: str, path: str) -> Entry:
        return Entry.decode(await self._call(Op.STAT, text(user), text(path)))

    async def list_directory(self, user: str, path: str, depth: int) -> list[Entry]:
        fields, found = await self._collect(Op.LIST, u32(depth), text(user), text(path)), []
        while fields:
            found.append(Entry.decode(fields))
        return found

    async def chmod(self, user: str, path: str, mode: int) -> None:
        await self._call(Op.CHMOD, u32(mode), text(user), text(path))

    async def make_directory(self, user: str, path: str) -> Entry:
        return Entry.decode(await self._call(Op.MKDIR, text(user), text(path)))

    async def move(self, user: str, source: str, destination: str) -> Entry:
        return Entry.decode(await self._call(Op.MOVE, text(user), text(source), text(destination)))

    async def remove(self, user: str, path: str) -> None:
        await self._call(Op.REMOVE, text(user), text(path))

    def read_file(self, user: str, path: str) -> Stream:
        """The stream's info is the absolute path."""
        return self._start(Op.READ, text(user), text(path))

    def write_file(self, user: str, path: str) -> Stream:
        """The stream's info is the absolute path. A new file is removed again unless the stream is finished."""
        return self._start(Op.WRITE, text(user), text(path))
