"""The agent's handle on one helper process, and on the uplink that serves its hub if that is not the host."""

import asyncio
import errno
import itertools
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self

import structlog

from hostagent.network.messages import HELLO, MAX_BYTES, Action, Denial, Reply, Request
from hostagent.network.plan import Plan
from hostagent.network.uplink import Uplink
from hostagent.programs import Child
from ramet.errors import Busy, explain, from_code
from ramet.network_policy import NetworkPolicy

log = structlog.get_logger(__name__)

REPLY_TIMEOUT_S = 60.0
_PACKAGE_ROOT = str(Path(__file__).parents[2])
_DEFAULT_POLICY = NetworkPolicy()

_Answer = tuple[Reply, list[int]]


class Hub:
    """Works until it is stopped or its helper dies. Then every request fails at once."""

    def __init__(self, helper: Child, channel: socket.socket, uplink: Uplink | None, discard: Callable[[int], object]):
        self._helper = helper
        self._channel = channel
        self._uplink = uplink
        self._discard = discard
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count(HELLO + 1)
        self._outbox: asyncio.Queue[Request] = asyncio.Queue()
        self._waiting: dict[int, asyncio.Future[_Answer]] = {}
        self._finished = asyncio.Event()
        self._died = False
        self.on_denial: Callable[[Denial], None] = lambda _: None
        self._connecting = asyncio.Lock()
        self._supervisor = asyncio.create_task(self._supervise())

    @classmethod
    async def start(cls, plan: Plan, uplink: Uplink | None, discard: Callable[[int], object]) -> Self:
        """`discard` closes a slot's descriptor that nobody waits for any more."""
        channel, helper_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        channel.setblocking(False)
        with helper_end:
            # The helper must import what the agent did, whatever its working directory holds.
            env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [_PACKAGE_ROOT, *sys.path]))}
            command = [sys.executable, "-P", "-m", "hostagent.network.helper", str(helper_end.fileno())]
            command += [plan.model_dump_json(), *([uplink.interface] if uplink else [])]
            try:
                helper = Child(command, pass_fds=[helper_end.fileno()], env=env)
            except BaseException:
                channel.close()
                raise
        hub = cls(helper, channel, uplink, discard)
        try:
            hello, _ = await hub._reply(HELLO)
            async with hub._connecting:
                if uplink and hub.alive:
                    await uplink.connect(helper.pid, hello.hub_namespace)
        except BaseException:
            await hub.stop()
            raise
        return hub

    @property
    def alive(self) -> bool:
        return not self._finished.is_set()

    def on_death(self, callback: Callable[[], object]) -> None:
        self._supervisor.add_done_callback(lambda _: self._died and callback())

    def tell(
        self, action: Action, index: int | None = None, policy: NetworkPolicy = _DEFAULT_POLICY, namespace: str = ""
    ) -> int:
        """Send a request without waiting for it, and return its serial number."""
        request = Request(serial=next(self._serials), action=action, index=index, policy=policy, namespace=namespace)
        if self.alive:
            self._outbox.put_nowait(request)
        return request.serial

    async def ask(
        self, action: Action, index: int | None = None, policy: NetworkPolicy = _DEFAULT_POLICY, namespace: str = ""
    ) -> None:
        await self._reply(self.tell(action, index, policy, namespace))

    async def add_slot(self, index: int, *, urgent: bool) -> int:
        """Return the descriptor that holds a new slot. After a failure or a cancellation, the slot is thrown away."""
        try:
            _, fds = await self._reply(self.tell("add" if urgent else "add_in_background", index))
            if not fds:  # The kernel drops a descriptor for which the receiver has no room.
                raise explain(OSError(errno.EMFILE, os.strerror(errno.EMFILE)))
        except BaseException:
            self.tell("unplug", index)
            raise
        return fds[0]

    async def stop(self) -> None:
        self._finished.set()
        await asyncio.shield(self._supervisor)

    async def _reply(self, serial: int) -> _Answer:
        if not self.alive:
            raise Busy("The network helper has stopped. Try again.")
        future: asyncio.Future[_Answer] = self._loop.create_future()
        self._waiting[serial] = future
        try:
            async with asyncio.timeout(REPLY_TIMEOUT_S):
                reply, fds = await asyncio.shield(future)
        except BaseException as error:
            if future.done():
                self._discard_all(future.result()[1])
            if isinstance(error, TimeoutError):
                raise Busy(f"The network helper did not answer within {REPLY_TIMEOUT_S:g} s.") from None
            raise
        finally:
            del self._waiting[serial]
        if reply.error_code is not None:
            raise from_code(reply.error_code, reply.error_message)
        return reply, fds

    def _discard_all(self, fds: list[int]) -> None:
        for fd in fds:
            self._discard(fd)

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
        reply = Reply.model_validate_json(packet)
        for denial in reply.denials:
            self.on_denial(denial)
        if reply.serial == HELLO and reply.error_code is not None:
            self._finished.set()  # The helper now exits, and that is no news.
        if future := self._waiting.get(reply.serial):
            future.set_result((reply, fds))
        else:
            self._discard_all(fds)

    async def _send(self) -> None:
        while True:
            request = await self._outbox.get()
            try:
                await self._loop.sock_sendall(self._channel, request.model_dump_json().encode())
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
            log.error("the network helper died", ending=ending)
        for serial, future in self._waiting.items():
            if not future.done():
                message = f"The network helper stopped ({ending}). Try again."
                future.set_result((Reply(serial=serial, error_code=Busy.code, error_message=message), []))
        if self._uplink:
            # The uplink would keep the hub alive, with a list of host addresses that goes stale.
            async with self._connecting:
                await self._uplink.disconnect()
        await asyncio.to_thread(self._channel.close)  # Unread replies hold taps, which are slow to close.


def _receive_with_fds(channel: socket.socket) -> tuple[bytes, list[int]]:
    # socket.recv_fds ignores its flags, and a tap must not leak into a child that another thread is starting.
    packet, ancillary, _, _ = channel.recvmsg(MAX_BYTES, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    return packet, [int.from_bytes(data, sys.byteorder) for _, _, data in ancillary if data]
