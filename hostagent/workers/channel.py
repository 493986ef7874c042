"""Calls between the agent and one of its workers, over a socket pair. Both run the same code and trust each other.

What is sent in one turn of the event loop arrives together and in order. A socket in it arrives as a copy.
"""

import asyncio
import io
import itertools
import pickle
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from typing import Any, Concatenate, ParamSpec, TypeVar

from ramet.errors import Busy, RametError, explain
from ramet.tasks import Background, log_failure

P = ParamSpec("P")
T = TypeVar("T")

CONGESTED_BYTES = 4 << 20
_READ_BYTES = 256 * 1024
_MAX_SOCKETS = 128  # Linux passes 253 at once.
_LENGTH = struct.Struct("<I")
_TELL, _ASK, _CANCEL, _ANSWER, _FAILURE = range(5)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, sockets: list[socket.socket]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._sockets = sockets

    def persistent_id(self, value: object) -> bool | None:
        if not isinstance(value, socket.socket):
            return None
        self._sockets.append(value.dup())
        return True


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, descriptors: deque[int]) -> None:
        super().__init__(file)
        self._descriptors = descriptors

    def persistent_load(self, _: object) -> socket.socket:
        arrived = socket.socket(fileno=self._descriptors.popleft())
        arrived.setblocking(False)
        return arrived


class Channel:
    def __init__(self, end: socket.socket, handler: object, on_lost: Callable[[], None]) -> None:
        """The other side calls `handler`'s methods. `on_lost` is called if it hangs up first."""
        end.setblocking(False)
        self._end, self._handler, self._on_lost = end, handler, on_lost
        self._loop, self._background = asyncio.get_running_loop(), Background()
        self._batch, self._sockets = io.BytesIO(), list[socket.socket]()
        self._unsent, self._unsent_bytes = deque[tuple[memoryview, list[socket.socket]]](), 0
        self._received, self._descriptors = bytearray(), deque[int]()
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._closed: RametError | None = None
        self._loop.add_reader(end, self._read)

    @property
    def is_congested(self) -> bool:
        return self._unsent_bytes > CONGESTED_BYTES

    def tell(self, method: Callable[Concatenate[Any, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """`method` is taken from the class that describes the other side."""
        self._send(_TELL, 0, (method.__name__, args, kwargs))

    async def ask(self, method: Callable[Concatenate[Any, P], Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Cancelling this cancels the other side's work."""
        if self._closed:
            raise copy(self._closed)
        number = next(self._numbers)
        answer: asyncio.Future[T] = self._asked.setdefault(number, self._loop.create_future())
        try:
            self._send(_ASK, number, (method.__name__, args, kwargs))
            return await answer
        except asyncio.CancelledError:
            self._send(_CANCEL, number, None)
            raise
        finally:
            del self._asked[number]

    def _send(self, kind: int, number: int, content: object) -> None:
        if self._closed:
            return
        message, sockets = io.BytesIO(), list[socket.socket]()
        _Pickler(message, sockets).dump((kind, number, content))
        if not self._batch.tell():
            self._loop.call_soon(self._flush)
        self._batch.write(message.getbuffer())
        self._sockets += sockets
        if len(self._sockets) >= _MAX_SOCKETS:
            self._flush()

    def _flush(self) -> None:
        if self._batch.tell() and not self._closed:
            data = _LENGTH.pack(self._batch.tell()) + self._batch.getvalue()
            self._unsent.append((memoryview(data), self._sockets))
            self._unsent_bytes += len(data)
            self._batch, self._sockets = io.BytesIO(), []
            self._write()

    def _write(self) -> None:
        while self._unsent:
            data, sockets = self._unsent[0]
            try:
                sent = socket.send_fds(self._end, [data], [each.fileno() for each in sockets])
            except BlockingIOError:
                return self._loop.add_writer(self._end, self._write)
            except OSError:
                return self._lose()
            while sockets:
                sockets.pop().close()
            self._unsent_bytes -= sent
            self._unsent[0] = (data[sent:], [])
            if sent == len(data):
                self._unsent.popleft()
        self._loop.remove_writer(self._end)
        return None

    def _read(self) -> None:
        try:
            data, descriptors, flags, _ = socket.recv_fds(self._end, _READ_BYTES, _MAX_SOCKETS)
        except BlockingIOError:
            return None
        except OSError:
            return self._lose()
        # With a socket missing, for want of descriptors, each later one would go to the wrong sandbox.
        if not data or flags & socket.MSG_CTRUNC:
            return self._lose()
        self._received += data
        self._descriptors += descriptors
        while len(self._received) >= _LENGTH.size and not self._closed:
            if len(self._received) < (end := _LENGTH.size + _LENGTH.unpack_from(self._received)[0]):
                break
            batch = io.BytesIO(self._received[_LENGTH.size : end])
            del self._received[:end]
            while batch.tell() < end - _LENGTH.size:
                try:
                    self._take(*_Unpickler(batch, self._descriptors).load())
                except Exception as error:
                    log_failure("a call between the agent and a worker", error)
        return None

    def _take(self, kind: int, number: int, content: Any) -> None:
        if kind == _TELL:
            getattr(self._handler, content[0])(*content[1], **content[2])
        elif kind == _ASK:
            task = self._answering[number] = self._background.start(content[0], self._answer(number, *content))
            task.add_done_callback(lambda _: self._answering.pop(number))
        elif kind == _CANCEL:
            with suppress(KeyError):  # The answer is on its way.
                self._answering[number].cancel()
        elif (answer := self._asked.get(number)) and not answer.done():
            (answer.set_result if kind == _ANSWER else answer.set_exception)(content)
        elif isinstance(content, socket.socket):
            content.close()

    async def _answer(self, number: int, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        try:
            self._send(_ANSWER, number, await getattr(self._handler, name)(*args, **kwargs))
        except Exception as error:
            self._send(_FAILURE, number, explain(error))

    def _lose(self) -> None:
        self._shut()
        self._on_lost()

    def _shut(self) -> None:
        if self._closed is None:
            self._closed = Busy("The sandbox's host agent is restarting. The sandbox runs on.")
            self._loop.remove_reader(self._end)
            self._loop.remove_writer(self._end)
            self._end.close()
            for answer in self._asked.values():
                if not answer.done():
                    answer.set_exception(copy(self._closed))

    async def close(self) -> None:
        self._on_lost = lambda: None
        self._flush()
        self._shut()
        await self._background.close()
