"""The agent's side of a guest whose link a worker holds."""

import socket
from collections.abc import Callable
from copy import copy

from hostagent.guest.client import Guest
from hostagent.guest.frames import Frame, Kind, ProtocolError
from hostagent.guest.link import MAX_UNSENT_BYTES, Carrier, Dial
from hostagent.workers.calls import AGENTS_STREAMS, DROPPED, News, Offer, WorkerSide
from hostagent.workers.channel import Channel
from ramet.errors import RametError


class DistantLink(Carrier):
    def __init__(
        self, channel: Channel, key: int, on_frame: Callable[[Frame], None], on_broken: Callable[[RametError], None]
    ) -> None:
        self._channel, self._key, self._on_frame, self.on_broken = channel, key, on_frame, on_broken
        self._dial: Dial | None = None
        # Kept open, since an engine may shut down the socket that it has given out.
        self._connection: socket.socket | None = None
        self._unchecked_bytes = 0

    async def connect(self, dial: Dial, *, maybe_torn: bool) -> None:
        self.disconnect()
        self._dial = dial
        await self._channel.ask(WorkerSide.connect, self._key, maybe_torn)

    async def dial(self) -> socket.socket:
        self._hang_up()
        if dial := self._dial:
            connection = await dial()
            if self._dial is dial:
                self._hang_up()
                self._connection = connection
                return connection
            connection.close()
        raise RametError(DROPPED)

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def receive(self, frame: Frame) -> None:
        try:
            self._on_frame(frame)
        except ProtocolError as error:
            self.disconnect()
            self.on_broken(ProtocolError(f"its guest broke the protocol: {error}"))

    def disconnect(self) -> None:
        self._channel.tell(WorkerSide.disconnect, self._key)
        self._hang_up()

    def close(self) -> None:
        self.disconnect()
        self._dial = None

    def send(self, kind: Kind, stream: int, payload: bytes = b"") -> None:
        self._unchecked_bytes += len(payload)
        self._channel.tell(WorkerSide.send, self._key, kind, stream, payload)

    async def room(self) -> None:
        if self._unchecked_bytes > MAX_UNSENT_BYTES:
            await self._channel.ask(WorkerSide.room, self._key)
            self._unchecked_bytes = 0

    def hold(self) -> None:
        self._channel.tell(WorkerSide.hold, self._key, True)

    def release(self) -> None:
        self._channel.tell(WorkerSide.hold, self._key, False)


class DistantGuest(Guest):
    link: DistantLink

    def __init__(self, channel: Channel, key: int, on_broken: Callable[[RametError], None]) -> None:
        channel.tell(WorkerSide.attach, key)
        super().__init__(on_broken, lambda *callbacks: DistantLink(channel, key, *callbacks), AGENTS_STREAMS)
        self.channel, self._key = channel, key
        self._offered: Offer | None = None
        self._requests_open = 0
        self.pauses = 0
        """While one is under way, requests must wait in the agent."""
        self.on_news: Callable[[News], None] | None = None

    @property
    def is_in_use(self) -> bool:
        return super().is_in_use or self._requests_open > 0

    def note(self, news: News) -> None:
        self._requests_open = news.requests_open
        if self.on_news:
            self.on_news(news)

    def offer(self, offer: Offer | None) -> None:
        if (offer := None if self.pauses or self._closed else offer) != self._offered:
            self._offered = offer
            self.channel.tell(WorkerSide.offer, self._key, offer)

    def cancel_all(self, why: RametError) -> None:
        self.offer(None)
        self.channel.tell(WorkerSide.cancel_all, self._key, copy(why))
        super().cancel_all(why)

    def close(self, why: RametError) -> None:
        self.channel.tell(WorkerSide.close, self._key, copy(self._closed or why))
        super().close(why)
