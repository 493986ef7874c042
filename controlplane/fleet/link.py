"""The way to one host of a cluster: mutual TLS, over a network that may swallow what is sent.

A start or a stream may be quiet for as long as it likes, so no deadline can tell it from a dead host. While any is
open the link asks the host for a sign of life, and cuts them all if none comes. That needs no database.
"""

import asyncio
import math
import socket
import ssl
import time
from contextlib import suppress

import h11
from starlette.types import Receive, Scope, Send

from ramet.errors import HostUnreachable
from ramet.remote_agent import Connection, NotSent, RemoteAgent, Streams
from ramet.service import LAST_WORK_S
from ramet.traffic_wire import PING_PATH

CHECK_INTERVAL_S = 0.5
# These find the single connection that a firewall has forgotten, and keep it from forgetting.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 15, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}


class Link(RemoteAgent):
    def __init__(self, host_id: str, tls: ssl.SSLContext, silent_s: float) -> None:
        super().__init__("", 0)
        self._host_id, self._tls, self._silent_s, self._name = host_id, tls, silent_s, ""
        self._calls: set[asyncio.Timeout] = set()
        self._minder: asyncio.Task[None] | None = None
        self._is_silent = self._is_closed = False
        self.heard_at = -math.inf

    def aim(self, address: str, port: int, name: str) -> None:
        """`name` is what the host's certificate must hold."""
        if (address, port, name) != (self._address, self._port, self._name):
            self._address, self._port, self._name = address, port, name
            self._down_since, self._is_silent = None, False
            self._drop_idle()

    @property
    def is_down(self) -> bool:
        return self._is_silent or self._down_since is not None

    def _where(self) -> str:
        return f"Host {self._host_id} ({self._address} port {self._port})"

    def _absence(self) -> NotSent:
        return NotSent(f"{self._where()} refuses connections. Start its agent, or read its log.")

    async def _open(self, worker: int | None) -> Streams:
        try:
            reader, writer = await super()._open(worker)
            try:
                await writer.start_tls(self._tls, server_hostname=self._name)
            except BaseException:
                writer.transport.abort()
                raise
        except ConnectionError:
            raise
        except ssl.SSLError as error:
            cause = getattr(error, "verify_message", None) or error.reason
            raise NotSent(f"{self._where()} did not prove that it is that host: {cause}.") from None
        except OSError as error:
            raise NotSent(f"{self._where()} cannot be reached: {error.strerror or error}.") from None
        with suppress(OSError, AttributeError):  # It may be gone already, which its first use finds.
            raw = writer.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                raw.setsockopt(socket.IPPROTO_TCP, option, value)
        return reader, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, connection = self._request(scope), None
        silence = f"{self._where()} does not answer"
        if self._is_silent or self._is_closed:
            raise NotSent(f"{silence}.")
        try:
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                self._minder = self._minder or asyncio.create_task(self._mind())
                try:
                    connection = await self._connect(self._worker_for(scope))
                    await self._exchange(connection, request, receive, send)
                finally:
                    self._calls.discard(call)
        except TimeoutError:
            if connection is None:
                raise NotSent(f"{silence}.") from None
            raise HostUnreachable(f"{silence}, so the request may or may not have been carried out.") from None

    def _release(self, connection: Connection) -> None:
        if connection.http.their_state is h11.DONE:
            self.heard_at = time.monotonic()
        super()._release(connection)
        if self._is_closed:
            self._drop_idle()

    async def _ping(self) -> None:
        async with asyncio.timeout(self._silent_s / 3):
            connection = self._take_idle(None) or Connection(*await self._open(None))
            try:
                connection.write(h11.Request(method="GET", target=PING_PATH, headers=[("host", "agent")]))
                connection.write(h11.EndOfMessage())
                while not isinstance(event := await connection.read(), h11.EndOfMessage):
                    if not isinstance(event, h11.Response | h11.Data):
                        raise ConnectionResetError
            finally:
                self._release(connection)

    async def _mind(self) -> None:
        """Runs while a call is open, and until a host that is down has come back."""
        began, misses = time.monotonic(), 0
        while self._calls or self.is_down:
            await asyncio.sleep(CHECK_INTERVAL_S)
            if not self.is_down and time.monotonic() - max(self.heard_at, began) < self._silent_s / 3:
                misses = 0
                continue
            try:
                await self._ping()
            except (OSError, h11.RemoteProtocolError, HostUnreachable) as error:
                # Twice, and the second time on a new connection: the first may be all that is wrong.
                self._drop_idle()
                misses += 1
                quiet_s = time.monotonic() - max(self.heard_at, began)
                # An agent that is stopping refuses new connections while it finishes the work on its old ones.
                if isinstance(error, ConnectionError):
                    self._down_since = self._down_since or time.monotonic()
                    quiet_s -= LAST_WORK_S
                if misses > 1 and quiet_s >= self._silent_s:
                    self._is_silent = True
                    self._cut()
            else:
                self._down_since, self._is_silent, misses = None, False, 0
        self._minder = None

    def _cut(self) -> None:
        while self._calls:
            self._calls.pop().reschedule(0)

    def close(self) -> None:
        self._is_closed = True
        if self._minder:
            self._minder.cancel()
        self._cut()
        super().close()
