"""Frames that arrive once and in order, over connections that may drop at any byte."""

import asyncio
import secrets
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

from hostagent.guest.frames import (
    FRAMING,
    PADDING,
    VERSION,
    Decoder,
    Fields,
    Frame,
    Kind,
    ProtocolError,
    encode,
    u32,
    u64,
)
from ramet.errors import RametError

Dial = Callable[[], Awaitable[socket.socket]]

ACK_AFTER_BYTES = 32 * 1024
MAX_UNSENT_BYTES = 2 * 1024 * 1024
FIRST_RETRY_S = 1.0
REDIAL_PAUSE_S = 0.02
# A capability: this guestd sees each new connection, and drops a torn frame by itself.
NEEDS_NO_PADDING = 1


class _Connection(asyncio.Protocol):
    def __init__(self, link: "Link", session: int) -> None:
        self._link = link
        self.decoder = Decoder(session)
        self.transport: asyncio.Transport
        self.settled = asyncio.Event()  # The guest has welcomed us, or the connection is lost.
        self.welcomed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._link._received(self, data)

    def connection_lost(self, error: Exception | None) -> None:
        self.settled.set()
        self._link._lost(self)


class Carrier(ABC):
    """What streams need of a link, which may be in another process."""

    @abstractmethod
    async def connect(self, dial: Dial, *, maybe_torn: bool) -> None:
        """Return once the guest has answered. From then on `dial` is called again whenever the connection drops."""

    @abstractmethod
    def disconnect(self) -> None:
        """Drop the connection and keep the session."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def send(self, kind: Kind, stream: int, payload: bytes = b"") -> None: ...

    @abstractmethod
    async def room(self) -> None:
        """Wait until the guest has caught up enough for more to be sent."""

    @abstractmethod
    def hold(self) -> None:
        """Keep later frames back until `release`, so that a capture finds none half delivered."""

    @abstractmethod
    def release(self) -> None: ...


class Link(Carrier):
    """One session with a guestd. A new Link makes the guest drop its streams; a new connection does not."""

    def __init__(self, on_frame: Callable[[Frame], None], on_broken: Callable[[RametError], None]) -> None:
        self._on_frame = on_frame
        self._on_broken = on_broken
        self._session = secrets.randbits(64) | 1
        self._connection: _Connection | None = None
        self._redial: asyncio.Task[None] | None = None
        self._dial: Dial | None = None
        self._replay: deque[tuple[int, bytes]] = deque()
        self._replay_bytes = 0
        self._last_sent = self._last_written = self._last_received = 0
        self._unacknowledged_bytes = 0
        self._held = self._established = False
        self._room = asyncio.Event()
        self.capabilities = 0

    async def connect(self, dial: Dial, *, maybe_torn: bool) -> None:
        self.disconnect()
        self._dial = dial
        while not await self._greet(await dial(), maybe_torn):
            maybe_torn = True
            await asyncio.sleep(REDIAL_PAUSE_S)

    async def _greet(self, sock: socket.socket, padded: bool) -> bool:
        loop = asyncio.get_running_loop()
        connection = _Connection(self, self._session)
        connection.decoder.skip_to_welcome(secrets.randbits(64))
        await loop.create_unix_connection(lambda: connection, sock=sock)
        self._connection = connection
        patience_s = FIRST_RETRY_S
        while not connection.settled.is_set():
            epoch = secrets.randbits(64)
            connection.decoder.skip_to_welcome(epoch)
            hello = Frame(Kind.HELLO, payload=u64(epoch) + u64(self._session) + u32(VERSION), ack=self._last_received)
            connection.transport.write((PADDING if padded else b"") + encode(hello, self._session))
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    await connection.settled.wait()
            padded, patience_s = True, patience_s * 2
        return connection.welcomed

    def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.transport.abort()
        if self._redial and self._redial is not asyncio.current_task():
            self._redial.cancel()

    def close(self) -> None:
        self.disconnect()
        self._dial = None
        self._replay.clear()
        self._replay_bytes = 0
        self._room.set()

    def _lost(self, connection: _Connection) -> None:
        if connection is self._connection:
            self._connection = None
            if connection.welcomed and self._dial:
                self._redial = asyncio.create_task(self._reconnect(self._dial))

    async def _reconnect(self, dial: Dial) -> None:
        try:
            await self.connect(dial, maybe_torn=not self.capabilities & NEEDS_NO_PADDING)
        except RametError as error:
            self._on_broken(error)

    def _received(self, connection: _Connection, data: bytes) -> None:
        if connection is not self._connection:
            return
        try:
            for frame in connection.decoder.feed(data):
                if connection.welcomed:
                    self._accept(frame)
                else:
                    self._welcome(connection, frame)
        except ProtocolError as error:
            self.disconnect()
            self._on_broken(ProtocolError(f"its guest broke the protocol: {error}"))

    def _welcome(self, connection: _Connection, frame: Frame) -> None:
        fields = Fields(frame.payload)
        _epoch, version, resumed, self.capabilities = fields.u64(), fields.u32(), fields.u32(), fields.u64()
        if frame.kind != Kind.WELCOME or version != VERSION:
            raise ProtocolError(f"it speaks version {version}, and this host speaks {VERSION}")
        if self._established and not resumed:
            raise ProtocolError("it has forgotten its session")
        connection.welcomed = self._established = True
        connection.settled.set()
        self._acknowledged(frame.ack)
        self._last_written = frame.ack
        self._flush()

    def _accept(self, frame: Frame) -> None:
        self._acknowledged(frame.ack)
        if frame.sequence > self._last_received + 1:
            raise ProtocolError("a frame is missing")
        if frame.sequence <= self._last_received:
            return
        self._last_received += 1
        self._unacknowledged_bytes += FRAMING + len(frame.payload)
        self._on_frame(frame)
        if self._unacknowledged_bytes >= ACK_AFTER_BYTES and (transport := self._open_transport()):
            self._unacknowledged_bytes = 0
            # A guest that never reads must not make these pile up.
            if transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
                transport.write(encode(Frame(Kind.ACK, ack=self._last_received), self._session))

    def _acknowledged(self, ack: int) -> None:
        if ack > self._last_sent:
            raise ProtocolError("it acknowledged a frame that was never sent")
        while self._replay and self._replay[0][0] <= ack:
            self._replay_bytes -= len(self._replay.popleft()[1])
        self._room.set()

    def _open_transport(self) -> asyncio.Transport | None:
        connection = self._connection
        usable = connection and connection.welcomed and not self._held and not connection.transport.is_closing()
        return connection.transport if connection and usable else None

    def _flush(self) -> None:
        transport = self._open_transport()
        if transport and self._last_written < self._last_sent:
            unwritten = min(self._last_sent - self._last_written, len(self._replay))
            transport.write(b"".join(self._replay[-back][1] for back in range(unwritten, 0, -1)))
            self._last_written = self._last_sent
            if transport.get_write_buffer_size() > 8 * MAX_UNSENT_BYTES + self._replay_bytes:
                self.disconnect()
                self._on_broken(ProtocolError("its guest broke the protocol: it acknowledged frames it never read"))

    def send(self, kind: Kind, stream: int, payload: bytes = b"") -> None:
        self._last_sent += 1
        encoded = encode(Frame(kind, stream, payload, 0, self._last_sent, self._last_received), self._session)
        self._replay.append((self._last_sent, encoded))
        self._replay_bytes += len(encoded)
        self._unacknowledged_bytes = 0
        self._flush()

    async def room(self) -> None:
        while self._replay_bytes > MAX_UNSENT_BYTES:
            self._room.clear()
            await self._room.wait()

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        self._held = False
        self._flush()
