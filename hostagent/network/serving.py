"""Serving a guest from sockets inside its slot, with a bound on all that it can make the helper hold."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from hostagent.network.base import GATEWAY_ADDRESS

_RETRY_S = 0.1


def listen(kind: socket.SocketKind, port: int) -> socket.socket:
    """On the gateway's address in the calling thread's namespace. A port below 1024 is one that no VM can take over."""
    listener = socket.socket(type=kind | socket.SOCK_NONBLOCK)
    try:
        if kind == socket.SOCK_STREAM:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((GATEWAY_ADDRESS, port))
        if kind == socket.SOCK_STREAM:
            listener.listen(256)
    except BaseException:
        listener.close()
        raise
    return listener


def reset_on_close(connection: socket.socket, reset: bool) -> None:
    """An orderly close would pass a cut download off as a whole one. This holds even if the helper is killed."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


@dataclass
class Quota:
    """How many conversations of one kind may be open at once."""

    each_guest: int
    all_guests: int
    used: int = 0


class Server:
    """One guest's listeners and conversations. A failure ends only the conversation that had it."""

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._sockets: set[socket.socket] = set()
        self._listening: set[asyncio.Task[None]] = set()
        self._conversations: set[asyncio.Task[None]] = set()

    def keep_receiving(self, listener: socket.socket, receive: Callable[[], Awaitable[None]]) -> None:
        async def loop() -> None:
            while True:
                try:
                    await receive()
                    await asyncio.sleep(0)  # A socket that is always ready would never let other guests in.
                except OSError:  # Out of descriptors, most likely.
                    await asyncio.sleep(_RETRY_S)

        self._sockets.add(listener)
        self._listening.add(asyncio.create_task(loop()))

    def keep_accepting(self, listener: socket.socket, converse: Callable[[socket.socket], Awaitable[None]]) -> None:
        async def accept() -> None:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            if task := self.start(lambda: converse(connection)):
                task.add_done_callback(lambda _: connection.close())
            else:
                reset_on_close(connection, True)
                connection.close()

        self.keep_receiving(listener, accept)

    def start(self, converse: Callable[[], Awaitable[None]]) -> asyncio.Task[None] | None:
        """None if the quota is used up."""
        if len(self._conversations) >= self._quota.each_guest or self._quota.used >= self._quota.all_guests:
            return None
        task = asyncio.create_task(_quietly(converse))
        self._conversations.add(task)
        self._quota.used += 1
        task.add_done_callback(self._ended)
        return task

    async def close(self) -> None:
        tasks = self._listening | self._conversations
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for listener in self._sockets:
            listener.close()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._conversations.remove(task)
        self._quota.used -= 1


async def _quietly(converse: Callable[[], Awaitable[None]]) -> None:
    with contextlib.suppress(OSError):
        await converse()


async def together(*works: Coroutine[Any, Any, None]) -> None:
    """Run all to their end, or until one of them loses its connection."""
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except* OSError as lost:
        raise ConnectionResetError from lost
