"""Many requests over one link, each with flow control of its own."""

import asyncio
import errno
import os
from collections import deque
from collections.abc import AsyncIterator, Callable
from copy import copy
from typing import Self

from hostagent.guest.frames import (
    DATA_OVERHEAD,
    MAX_PAYLOAD,
    MAX_REQUEST,
    WINDOW,
    Fields,
    Frame,
    Kind,
    ProtocolError,
    u32,
)
from hostagent.guest.link import Carrier, Link
from ramet.blame import Blame
from ramet.errors import InvalidRequest, RametError

NO_SUCH_USER, WATCH_OVERFLOW, TOO_MANY_WATCHERS, TOO_MANY_DIRECTORIES = range(1000, 1004)
# A disk that fails under the guest looks like these, and so do a host and a guestd that disagree.
_MAYBE_OURS = (errno.EIO, errno.EROFS, errno.EUCLEAN, errno.EBADMSG, errno.ENOSYS, errno.EPROTO)


class GuestError(RametError):
    """An operation failed inside the guest."""

    code = "guest_error"
    blame = Blame.WORKLOAD

    def __init__(self, message: str, number: int = 0, subject: str = "") -> None:
        super().__init__(message)
        self.number, self.subject = number, subject

    @staticmethod
    def about(subject: str, number: int) -> "GuestError":
        cause = "no such user" if number == NO_SUCH_USER else os.strerror(number & 0xFFFF).lower()
        kind = GuestFault if number in _MAYBE_OURS else GuestError
        return kind(f"{subject}: {cause}" if subject else cause, number, subject)


class GuestFault(GuestError):
    """It failed in a way that the workload alone seldom brings about."""

    code = "guest_fault"
    blame = Blame.UNKNOWN


class Stream:
    """One request. As a context manager it cancels the request unless that has ended."""

    def __init__(self, link: Carrier, identifier: int, on_end: Callable[[int], object]) -> None:
        self._link = link
        self._id = identifier
        self._on_end = on_end
        self._changed = asyncio.Event()
        self._info: Fields | None = None
        self._data: deque[tuple[int, bytes]] = deque()
        self._guest_credit = self._credit = WINDOW
        self._consumed = 0
        self._output_ended = self._input_ended = False
        self._outcome: Fields | RametError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel(RametError("The request was cancelled."))

    def cancel(self, why: RametError) -> None:
        if self._outcome is None:
            self._link.send(Kind.CANCEL, self._id)
            self.end(why)

    def end(self, outcome: Fields | RametError) -> None:
        self._outcome = outcome
        self._on_end(self._id)
        self._changed.set()

    def receive(self, frame: Frame) -> None:
        if frame.kind == Kind.DATA:
            if len(frame.payload) > self._guest_credit or self._guest_credit <= 0:
                raise ProtocolError("it sent more than its credit")
            self._guest_credit -= len(frame.payload) + DATA_OVERHEAD
            self._data.append((frame.channel, frame.payload))
        elif frame.kind == Kind.CREDIT:
            self._credit = min(WINDOW, self._credit + Fields(frame.payload).u32())
        elif frame.kind == Kind.INFO:
            self._info = Fields(frame.payload)
        elif frame.kind == Kind.END_OF_DATA:
            self._output_ended = True
        elif frame.kind == Kind.DONE:
            fields = Fields(frame.payload)
            number, subject = fields.u32(), fields.text()
            self.end(GuestError.about(subject, number) if number else fields)
        self._changed.set()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition() and self._outcome is None:
            self._changed.clear()
            await self._changed.wait()

    async def info(self) -> Fields:
        """What the guest says once the request is under way."""
        await self._until(lambda: self._info is not None)
        if self._info is None:
            await self.result()
            raise ProtocolError("The guest ended a request that it never began.")
        return self._info

    async def result(self) -> Fields:
        await self._until(lambda: False)
        if isinstance(self._outcome, Fields):
            return self._outcome
        assert self._outcome is not None
        raise self._outcome

    async def read(self) -> tuple[int, bytes] | None:
        """The next data and its channel, or None once there is no more and none was lost. Safe to cancel."""
        await self._until(lambda: self._data or self._output_ended)
        if not self._data:
            if not self._output_ended:
                await self.result()
            return None
        channel, parts = self._data[0][0], []
        while self._data and self._data[0][0] == channel:
            parts.append(self._data.popleft()[1])
            self._consumed += len(parts[-1]) + DATA_OVERHEAD
        if self._consumed >= WINDOW // 4 and self._outcome is None:
            self._link.send(Kind.CREDIT, self._id, u32(self._consumed))
            self._guest_credit += self._consumed
            self._consumed = 0
        return channel, b"".join(parts)

    async def chunks(self) -> AsyncIterator[bytes]:
        while (data := await self.read()) is not None:
            yield data[1]

    async def write(self, data: bytes) -> None:
        for at in range(0, len(data), MAX_PAYLOAD):
            part = data[at : at + MAX_PAYLOAD]
            await self._until(lambda: self._credit >= MAX_PAYLOAD)
            await self._link.room()
            if self._outcome is not None:
                await self.result()
                raise ProtocolError("The guest ended a request before its input.")
            self._credit -= len(part)
            self._link.send(Kind.DATA, self._id, part)

    def end_input(self) -> None:
        """Half-close: what was written still arrives, and reading goes on. Repeatable."""
        if self._outcome is None and not self._input_ended:
            self._input_ended = True
            self._link.send(Kind.END_OF_DATA, self._id)

    async def finish(self) -> Fields:
        """End the input, and wait until the guest has written all of it."""
        self.end_input()
        return await self.result()


class Streams:
    def __init__(
        self,
        on_broken: Callable[[RametError], None] | None = None,
        make_link: Callable[[Callable[[Frame], None], Callable[[RametError], None]], Carrier] = Link,
        id_bit: int = 0,
    ) -> None:
        """`on_broken` is told when the link is lost for good, and must then call `close`.

        Ids have 31 bits of their own, and `id_bit` can set the last, so that two of these can share a link.
        """
        self.link, self._id_bit = make_link(self._receive, on_broken or self.close), id_bit
        self._open: dict[int, Stream] = {}
        self._last_id = 0
        self._closed: RametError | None = None

    @property
    def is_in_use(self) -> bool:
        return bool(self._open)

    def _receive(self, frame: Frame) -> None:
        if stream := self._open.get(frame.stream):
            stream.receive(frame)
        elif (frame.stream, frame.kind) == (0, Kind.INFO):
            self._notice(Fields(frame.payload))

    def _notice(self, fields: Fields) -> None:
        """What the guest says unasked."""

    def open(self, request: bytes) -> Stream:
        if self._closed:
            raise copy(self._closed)
        if len(request) > MAX_REQUEST:
            raise InvalidRequest(f"The request is over {MAX_REQUEST} bytes, the most that a guest takes.")
        while True:
            self._last_id = self._last_id % 0x7FFFFFFF + 1
            if (identifier := self._last_id | self._id_bit) not in self._open:
                break
        stream = self._open[identifier] = Stream(self.link, identifier, self._open.pop)
        for at in range(0, len(request), MAX_PAYLOAD):
            kind = Kind.OPEN if at + MAX_PAYLOAD >= len(request) else Kind.OPEN_PART
            self.link.send(kind, identifier, request[at : at + MAX_PAYLOAD])
        return stream

    def cancel_all(self, why: RametError) -> None:
        for stream in list(self._open.values()):
            stream.cancel(copy(why))

    def close(self, why: RametError) -> None:
        """End every request with `why`, and refuse later ones with it. Repeatable."""
        self._closed = self._closed or why
        self.link.disconnect()
        self.cancel_all(self._closed)
        self.link.close()
