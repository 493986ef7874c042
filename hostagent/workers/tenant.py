"""A worker's side of one sandbox."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from hostagent.audit.trail import Entry, Trail
from hostagent.engines.process import is_stopped
from hostagent.envd.ends import note_end
from hostagent.guest.client import Guest
from hostagent.guest.frames import FRAMING, WINDOW, Frame, Kind, ProtocolError
from hostagent.history import Log
from hostagent.snapshots.manifest import Workload
from hostagent.workers.calls import AGENTS_STREAMS, AgentSide, News, Offer
from hostagent.workers.channel import Channel
from ramet.errors import RametError, SandboxGone
from ramet.wire import Level


class SharedGuest(Guest):
    """Its link also carries the agent's streams."""

    def __init__(self, channel: Channel, key: int) -> None:
        super().__init__(self._broke)
        self._channel, self._key = channel, key
        self._agents_streams: set[int] = set()
        self._backlog_bytes = 0

    def _broke(self, error: RametError) -> None:
        self._channel.tell(AgentSide.broke, self._key, error)

    async def dial_through_agent(self) -> socket.socket:
        return await self._channel.ask(AgentSide.dial, self._key)

    def send_for_agent(self, kind: Kind, stream: int, payload: bytes) -> None:
        if kind in (Kind.OPEN_PART, Kind.OPEN):
            self._agents_streams.add(stream)
        elif kind == Kind.CANCEL:
            self._agents_streams.discard(stream)
        self._backlog_bytes = 0
        self.link.send(kind, stream, payload)

    def _receive(self, frame: Frame) -> None:
        if not frame.stream & AGENTS_STREAMS:
            super()._receive(frame)
        elif frame.stream in self._agents_streams:
            # The agent checks a guest's credit, but not before the frames have waited here.
            self._backlog_bytes = (
                self._backlog_bytes + FRAMING + len(frame.payload) if self._channel.is_congested else 0
            )
            if self._backlog_bytes > 4 * WINDOW * len(self._agents_streams):
                raise ProtocolError("it sent more than its credit")
            if frame.kind == Kind.DONE:
                self._agents_streams.remove(frame.stream)
            self._channel.tell(AgentSide.receive, self._key, frame)


class _Outbox(Log):
    def __init__(self, on_line: Callable[[], None]) -> None:
        super().__init__()
        self._on_line = on_line

    def add(self, level: Level, message: str) -> None:
        super().add(level, message)
        self._on_line()


class Tenant:
    """A `Target`. The agent has judged all that could refuse a request, but for a lease."""

    gone: SandboxGone | None = None

    def __init__(
        self, channel: Channel, key: int, on_news: Callable[["Tenant"], None], record: Callable[[str, Entry], None]
    ) -> None:
        self.key, self._on_news = key, partial(on_news, self)
        self.guest, self.log = SharedGuest(channel, key), _Outbox(self._on_news)
        self.trail = Trail(lambda entry: record(self.offer.sandbox_id, entry) if hasattr(self, "offer") else None)
        self.guest.on_exit = partial(note_end, self)
        self.offer: Offer
        self._requests_open, self._was_asked = 0, False

    @property
    def workload(self) -> Workload:
        return self.offer.workload

    @property
    def stands_still(self) -> bool:
        return self.offer.leased_pid is not None and is_stopped(self.offer.leased_pid)

    def check_running(self) -> None:
        """Such a request has gone to the agent."""

    def tell_of_rewind(self) -> None:
        """Likewise."""

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._requests_open, self._was_asked = self._requests_open + 1, True
        self._on_news()
        try:
            yield
        finally:
            self._requests_open -= 1
            self._on_news()

    def news(self) -> News:
        was_asked, self._was_asked = self._was_asked, False
        return News(self.key, self.log.take(), self._requests_open, was_asked)
