"""Mends two things in how uvicorn reads the head of a request.

It would gather a head without end. And it would drop the body of a request that offers an upgrade which is not taken,
as Java's client and `curl --http2` do with h2c.
"""

import sys

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ramet.errors import OverLimit
from ramet.web import failure


class _Protocol(HttpToolsProtocol):
    limit: int
    refusal: bytes
    _head_bytes: int | None = 0
    """None within a body."""
    _again: tuple[bytes, int] | None = None
    """A head without its offer of an upgrade, and where in the data the original ended."""

    def _parse(self, data: bytes) -> None:
        super().data_received(data)
        while self._again:
            (head, end), self._again = self._again, None
            super().data_received(data := head + data[end:])

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is None:
            return self._parse(data)
        room = self.limit - self._head_bytes
        fits, rest = data[:room], data[room:]
        self._head_bytes += len(fits)
        self._parse(fits)
        if not rest or self.transport.is_closing() or self.transport.get_protocol() is not self:
            return None
        if self._head_bytes != self.limit:
            return self.data_received(rest)
        self.transport.write(self.refusal)
        return self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _should_upgrade(self) -> bool:
        return self._get_upgrade() is not None

    def handle_websocket_upgrade(self) -> None:
        """Called while the parser's exception is handled, which says where the head ended."""
        if self._get_upgrade() == b"websocket":
            return super().handle_websocket_upgrade()
        stopped = sys.exception()
        assert isinstance(stopped, httptools.HttpParserUpgrade)
        first = b"%s %s HTTP/%s" % (self.scope["method"].encode(), self.url, self.scope["http_version"].encode())
        lines = [first, *(b"%s:%s" % pair for pair in self.headers if pair[0] != b"upgrade")]
        self._again = (b"\r\n".join(lines) + b"\r\n\r\n", stopped.args[0])
        self.parser = httptools.HttpRequestParser(self)  # The old one may consider the connection closed.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn sets it.
        return None


def http_protocol(limit_kb: int) -> type[HttpToolsProtocol]:
    error = OverLimit(f"The request's URL and headers are over {limit_kb} KiB, which is the limit RAMET_MAX_HEADER_KB.")
    body = failure(error, 431).model_dump_json().encode()
    headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)

    class Bounded(_Protocol):
        limit, refusal = limit_kb * 1024, STATUS_LINE[431] + headers + body

    return Bounded
