"""guestd's operations, as typed calls."""

import ipaddress
import os
import time
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum

from hostagent.guest.frames import Fields, text, texts, u32, u64
from hostagent.guest.messages import (
    Change,
    ChangeDecoder,
    Command,
    Entry,
    Exit,
    Metrics,
    Process,
    Selector,
    TerminalSize,
    Watch,
)
from hostagent.guest.streams import Stream, Streams
from hostagent.network.base import GUEST_ADDRESS
from ramet.errors import InvalidRequest, OverLimit

__all__ = ["Command", "Entry", "Exit", "Guest", "Metrics", "Op", "Selector"]

MAX_LISTING_BYTES = 32 << 20
ENTROPY_BYTES = 32
TO_THE_END = (1 << 63) - 1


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
    RESIZE = 16
    STAT = 20
    LIST = 21
    MKDIR = 22
    MOVE = 23
    REMOVE = 24
    READ = 25
    WRITE = 26
    CHMOD = 27
    WATCH = 30
    CHANGES = 31
    UNWATCH = 32


class Guest(Streams):
    """Relative paths start at the user's home. What fails in the guest raises GuestError."""

    on_exit: Callable[[int, str, Exit], None] | None = None
    """Told the pid, the program and the end of each command that has a note, listened to or not."""

    def _start(self, op: Op, *fields: bytes) -> Stream:
        return self.open(b"".join((u32(op), *fields)))

    async def _call(self, op: Op, *fields: bytes) -> Fields:
        with self._start(op, *fields) as stream:
            return await stream.result()

    async def _collect(self, max_bytes: int, op: Op, *fields: bytes) -> bytes:
        listing = bytearray()
        with self._start(op, *fields) as stream:
            async for chunk in stream.chunks():
                listing += chunk
                if len(listing) > max_bytes:
                    raise OverLimit(f"The listing is over {max_bytes >> 20} MiB (RAMET_MAX_LISTING_MB).")
        return bytes(listing)

    def _notice(self, fields: Fields) -> None:
        if self.on_exit:
            self.on_exit(fields.u32(), fields.text(), Exit.decode(fields))

    async def ping(self) -> None:
        await self._call(Op.PING)

    async def freeze(self) -> None:
        """Stop the workload, and hold the link until `wake`. The answer proves that no frame is on its way in."""
        with self._start(Op.FREEZE) as stream:
            self.link.hold()
            await stream.result()

    async def freeze_and_sync(self) -> None:
        """The sync goes out before the link is held, as no later request arrives until `wake`."""
        with self._start(Op.FREEZE) as freezing, self._start(Op.SYNC) as syncing:
            self.link.hold()
            await freezing.result()
            await syncing.result()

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
        """The stream's info is the pid, its data the output on each Channel, and its result an Exit."""
        return self._start(Op.SPAWN, command.encode())

    async def run_quietly(self, command: Command) -> Exit:
        with self.spawn(command) as stream:
            async for _ in stream.chunks():
                pass
            return Exit.decode(await stream.result())

    def attach(self, selector: Selector) -> Stream:
        """Like `spawn`, starting with the last of the output that nobody has heard."""
        return self._start(Op.ATTACH, selector.encode())

    async def processes(self, max_bytes: int = MAX_LISTING_BYTES) -> list[Process]:
        fields, found = Fields(await self._collect(max_bytes, Op.PROCESSES)), []
        while fields:
            found.append(Process(fields.u32(), fields.text(), fields.text()))
        return found

    async def signal(self, selector: Selector, number: int) -> None:
        await self._call(Op.SIGNAL, u32(number), selector.encode())

    def stdin(self, selector: Selector) -> Stream:
        return self._start(Op.STDIN, selector.encode())

    async def close_stdin(self, selector: Selector) -> None:
        await self._call(Op.CLOSE_STDIN, selector.encode())

    async def resize(self, selector: Selector, size: TerminalSize) -> None:
        await self._call(Op.RESIZE, size.encode(), selector.encode())

    async def stat(self, user: str, path: str) -> Entry:
        return Entry.decode(await self._call(Op.STAT, text(user), text(path)))

    async def list_directory(self, user: str, path: str, depth: int, max_bytes: int = MAX_LISTING_BYTES) -> list[Entry]:
        fields, found = Fields(await self._collect(max_bytes, Op.LIST, u32(depth), text(user), text(path))), []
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

    def read_file(self, user: str, path: str, start: int = 0, length: int = TO_THE_END) -> Stream:
        """The stream's info is the absolute path and the size. A negative `start` counts from the end.

        A size of 0 is not to be believed, as with files in /proc. Such a file is sent whole.
        """
        return self._start(Op.READ, u64(start % (1 << 64)), u64(length), text(user), text(path))

    def write_file(self, user: str, path: str, metadata: Mapping[str, str] | None = None) -> Stream:
        """The stream's info is the absolute path. A new file is removed again unless the stream is finished."""
        pairs = [text(key) + text(value) for key, value in (metadata or {}).items()]
        return self._start(Op.WRITE, u32(len(pairs)), *pairs, text(user), text(path))

    def watch(self, watch: Watch) -> Stream:
        """The stream's info says that the watch has begun, and its data is for a ChangeDecoder."""
        return self._start(Op.WATCH, text(""), watch.encode())

    async def add_watcher(self, name: str, watch: Watch) -> None:
        """The guest keeps it, so it outlives this agent and follows a fork."""
        await self._call(Op.WATCH, text(name), watch.encode())

    async def take_changes(self, name: str, max_bytes: int) -> list[Change]:
        return ChangeDecoder().feed(await self._collect(max_bytes, Op.CHANGES, text(name)))

    async def remove_watcher(self, name: str) -> None:
        await self._call(Op.UNWATCH, text(name))
