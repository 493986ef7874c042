"""Carries HTTP to a host agent in another process, and its answers back.

h11 does the framing. httpx cannot do this job: it reads no response until the whole request is sent, whereas a
sandbox may answer an upload early or while its input still streams in.
"""

import asyncio
import math
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field

import h11
from starlette.types import Receive, Scope, Send

from ramet.errors import HostUnreachable, InvalidRequest
from ramet.traffic_wire import TO_WORKER, WORKERS_HEADER, sandbox_of, worker_of

# From when an outage is first seen, so that a request of several calls waits once, and a long outage fails fast.
RETURN_WAIT_S = 15
RECONNECT_INTERVAL_S = 0.05
# Well under the agent's own limit, so that it never closes a connection just as a request goes out on it.
IDLE_S = 300
MAX_IDLE_CONNECTIONS = 128
READ_BYTES = 256 * 1024
UNASKED_BYTES = 64 * 1024
"""Past this, no more of a body is read until the agent asks for it. So a caller can keep what a refusal would lose."""
_WORKERS = WORKERS_HEADER.encode()
# These describe one hop. Transfer-Encoding stays in a request, where it tells h11 how to frame the body.
_REQUEST_HOP = frozenset({b"connection", b"keep-alive", b"upgrade", b"expect", b"te", b"host"})
_RESPONSE_HOP = frozenset({b"connection", b"keep-alive", b"transfer-encoding", b"date", b"server", _WORKERS})

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class NotSent(HostUnreachable):
    """The request never left, so it is safe to make it elsewhere."""


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    worker: int | None = None
    """Which of the agent's has it."""
    workers: int | None = None
    """How many the agent has, by its last answer here."""
    http: h11.Connection = field(default_factory=lambda: h11.Connection(h11.CLIENT))
    idle_since: float = 0
    client_left: bool = False
    heard: asyncio.Event = field(default_factory=asyncio.Event)
    """Whether the agent has said anything to this request, if only "100 Continue"."""

    def write(self, *events: h11.Event) -> None:
        self.writer.write(b"".join(self.http.send(event) or b"" for event in events))

    async def read(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(READ_BYTES))
        self.heard.set()
        return event

    def close(self) -> None:
        self.writer.transport.abort()


def _may_be_long(header: tuple[bytes, bytes]) -> bool:
    name, value = header
    return name == b"transfer-encoding" or (name == b"content-length" and int(value) > UNASKED_BYTES)


async def _send_body(connection: Connection, receive: Receive) -> None:
    """Then wait for the client to hang up, and do the same to the agent."""
    sent = 0
    with suppress(OSError):  # The agent went away, which whoever reads the response finds too.
        while (message := await receive())["type"] == "http.request":
            data = [h11.Data(message["body"])] if message.get("body") else []
            connection.write(*data, *([] if message.get("more_body") else [h11.EndOfMessage()]))
            await connection.writer.drain()
            sent += len(message.get("body", b""))
            if sent > UNASKED_BYTES and message.get("more_body"):
                await connection.heard.wait()
        connection.client_left = True
        connection.close()


async def _return_response(connection: Connection, send: Send) -> None:
    """All but its end."""
    while not isinstance(event := await connection.read(), h11.EndOfMessage):
        if isinstance(event, h11.Response):
            connection.workers = next((int(value) for name, value in event.headers if name == _WORKERS), 0)
            headers = [header for header in event.headers if header[0] not in _RESPONSE_HOP]
            await send({"type": "http.response.start", "status": event.status_code, "headers": headers})
        elif isinstance(event, h11.Data):
            await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
        elif not isinstance(event, h11.InformationalResponse):
            raise ConnectionResetError


class RemoteAgent:
    """An ASGI application that stands in for the agent's own. It raises HostUnreachable, even within a response."""

    def __init__(self, address: str, port: int) -> None:
        self._address, self._port = address, port
        self._idle = defaultdict[int | None, deque[Connection]](deque)
        self._workers = 0
        # An agent that was never there is not waited for.
        self._down_since: float | None = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request(scope)
        await self._exchange(await self._connect(self._worker_for(scope)), request, receive, send)

    def _worker_for(self, scope: Scope) -> int | None:
        sandbox_id = sandbox_of(scope) if self._workers else None
        return worker_of(sandbox_id, self._workers) if sandbox_id else None

    async def _exchange(self, connection: Connection, request: h11.Request, receive: Receive, send: Send) -> None:
        connection.heard.clear()
        connection.write(request)
        sending = asyncio.create_task(_send_body(connection, receive))
        try:
            await _return_response(connection, send)
        except (OSError, h11.RemoteProtocolError):
            if connection.client_left:
                return
            raise HostUnreachable(
                "The host agent stopped before it had answered, so the request may or may not have been carried out."
            ) from None
        finally:
            sending.cancel()
            self._release(connection)
        await send({"type": "http.response.body", "body": b""})

    def _request(self, scope: Scope) -> h11.Request:
        # Some callers put the query into raw_path as well.
        target = scope["raw_path"].partition(b"?")[0] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        headers = [(b"host", b"agent"), *(header for header in scope["headers"] if header[0] not in _REQUEST_HOP)]
        if any(map(_may_be_long, headers)):
            headers.append((b"expect", b"100-continue"))
        try:
            return h11.Request(method=scope["method"], target=target, headers=headers)
        except h11.LocalProtocolError:
            raise InvalidRequest("The request's path or headers are not valid HTTP/1.1.") from None

    def _take_idle(self, worker: int | None) -> Connection | None:
        while self._idle[worker]:
            connection = self._idle[worker].pop()
            closed = connection.reader.at_eof() or connection.writer.is_closing()
            if not closed and time.monotonic() - connection.idle_since < IDLE_S:
                return connection
            connection.close()
        return None

    async def _open(self, worker: int | None) -> Streams:
        # It sets TCP_NODELAY.
        reader, writer = await asyncio.open_connection(self._address, self._port, limit=READ_BYTES)
        if worker is not None:
            writer.write(TO_WORKER + bytes([worker]))
        return reader, writer

    def _absence(self) -> NotSent:
        return NotSent(
            f"The host agent does not answer on {self._address} port {self._port}. "
            "Start `ramet hostagent`, or read its log."
        )

    async def _connect(self, worker: int | None) -> Connection:
        if connection := self._take_idle(worker):
            return connection
        while True:
            try:
                reader, writer = await self._open(worker)
            except ConnectionError:
                self._down_since = self._down_since or time.monotonic()
                if time.monotonic() - self._down_since > RETURN_WAIT_S:
                    raise self._absence() from None
                await asyncio.sleep(RECONNECT_INTERVAL_S)
            else:
                self._down_since = None
                return Connection(reader, writer, worker)

    def _release(self, connection: Connection) -> None:
        if connection.workers is not None:
            self._workers, connection.workers = connection.workers, None
        whole = connection.http.our_state is h11.DONE and connection.http.their_state is h11.DONE
        if whole and not connection.client_left:
            connection.http.start_next_cycle()
            connection.idle_since = time.monotonic()
            (idle := self._idle[connection.worker]).append(connection)
            if len(idle) > MAX_IDLE_CONNECTIONS:
                idle.popleft().close()
        else:
            connection.close()

    def _drop_idle(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop().close()

    def close(self) -> None:
        self._drop_idle()
