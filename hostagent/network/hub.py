"""The agent's handle on one helper process, and on the uplink that serves its hub."""

import asyncio
import errno
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self

import structlog

from hostagent.network.messages import HUB, MAX_BYTES, Reply, Request
from hostagent.network.uplink import Uplink
from hostagent.programs import Child
from ramet.errors import Busy, RametError, explain, from_code

log = structlog.get_logger(__name__)

REPLY_TIMEOUT_S = 60.0
_PACKAGE_ROOT = str(Path(__file__).parents[2])
_NO_TAP = -1


class Hub:
    """Works until it is stopped or its helper dies. Then every request fails at once, and all its slots are cut off."""

    def __init__(self, helper: Child, channel: socket.socket, uplink: Uplink, close_tap: Callable[[int], object]):
        self._helper = helper
        self._channel = channel
        self._uplink = uplink
        self._close_tap = close_tap
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[Request] = asyncio.Queue()
        self._waiting: dict[int, asyncio.Future[int | RametError]] = {}
        self._finished = asyncio.Event()
        self._died = False
        self._connecting = asyncio.Lock()
        self._supervisor = asyncio.create_task(self._supervise())

    @classmethod
    async def start(cls, nft: str, uplink: Uplink, close_tap: Callable[[int], object]) -> Self:
        channel, helper_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        channel.setblocking(False)
        with helper_end:
            # The helper must import what the agent did, whatever its working directory holds.
            env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [_PACKAGE_ROOT, *sys.path]))}
            command = [sys.executable, "-P", "-m", "hostagent.network.helper", str(helper_end.fileno())]
            command += [nft, uplink.interface, uplink.dns_address]
            try:
                helper = Child(command, pass_fds=[helper_end.fileno()], env=env)
            except BaseException:
                channel.close()
                raise
        hub = cls(helper, channel, uplink, close_tap)
        try:
            await hub._reply(HUB)
            async with hub._connecting:
                if hub.alive:
                    await uplink.connect(helper.pid)
        except BaseException:
            await hub.stop()
            raise
        return hub

    @property
    def alive(self) -> bool:
        return not self._finished.is_set()

    async def add_slot(self, index: int, *, urgent: bool) -> int:
        """Return a new slot's tap. If the caller is cancelled, the slot is thrown away when it arrives."""
        self._outbox.put_nowait(Request("add" if urgent else "add_in_background", index))
        return await self._reply(index)

    def unplug_slot(self, index: int) -> None:
        if self.alive:
            self._outbox.put_nowait(Request("unplug", index))

    async def stop(self) -> None:
        self._finished.set()
        await asyncio.shield(self._supervisor)

    async def _reply(self, index: int) -> int:
        if not self.alive:
            raise Busy("The network helper has stopped. Try again.")
        future: asyncio.Future[int | RametError] = self._loop.create_future()
        self._waiting[index] = future
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_S):
                outcome = await asyncio.shield(future)
        except BaseException as error:
            if future.done():
                self._discard(future.result())
            if isinstance(error, TimeoutError):
                raise Busy(f"The network helper did not answer within {REPLY_TIMEOUT_S:g} s.") from None
            raise
        finally:
            del self._waiting[index]
        if isinstance(outcome, RametError):
            raise outcome
        return outcome

    def _discard(self, outcome: int | RametError) -> None:
        if isinstance(outcome, int) and outcome != _NO_TAP:
            self._close_tap(outcome)

    def _receive(self) -> None:
        try:
            packet, fds = _receive_with_fds(self._channel)
        except BlockingIOError:
            return
        except ConnectionError:
            packet, fds = b"", []
        if not packet:
            self._loop.remove_reader(self._channel)
            self._died = self.alive
            self._finished.set()
            return
        reply = Reply.decode(packet)
        outcome: int | RametError
        if reply.error_code is not None:
            outcome = from_code(reply.error_code, reply.error_message)
            if reply.index == HUB:
                self._finished.set()  # The helper now exits, and that is no news.
        elif reply.index == HUB:
            outcome = _NO_TAP
        else:
            # The kernel drops a descriptor for which the receiver has no room.
            outcome = fds[0] if fds else explain(OSError(errno.EMFILE, os.strerror(errno.EMFILE)))
        if future := self._waiting.get(reply.index):
            future.set_result(outcome)
        else:
            self._discard(outcome)

    async def _send(self) -> None:
        while True:
            request = await self._outbox.get()
            try:
                await self._loop.sock_sendall(self._channel, request.encode())
            except ConnectionError:
                return  # The reader sees the same end.

    async def _supervise(self) -> None:
        self._loop.add_reader(self._channel, self._receive)
        sender = asyncio.create_task(self._send())
        await self._finished.wait()
        self._loop.remove_reader(self._channel)
        sender.cancel()
        await self._helper.kill()
        ending = await self._helper.ending()
        if self._died:
            log.error("the network helper died; the sandboxes that it served have no network", ending=ending)
        for future in self._waiting.values():
            if not future.done():
                future.set_result(Busy(f"The network helper stopped ({ending}). Try again."))
        # The uplink would keep the hub alive, with a list of host addresses that goes stale.
        async with self._connecting:
            await self._uplink.disconnect()
        await asyncio.to_thread(self._channel.close)  # Unread replies hold taps, which are slow to close.


def _receive_with_fds(channel: socket.socket) -> tuple[bytes, list[int]]:
    # socket.recv_fds ignores its flags, and a tap must not leak into a child that another thread is starting.
    packet, ancillary, _, _ = channel.recvmsg(MAX_BYTES, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    return packet, [int.from_bytes(data, sys.byteorder) for _, _, data in ancillary if data]
