"""Bounds the head of a request, which uvicorn would gather without end."""

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ramet.errors import OverLimit
from ramet.web import failure


def with_bounded_heads(limit_kb: int) -> type[HttpToolsProtocol]:
    error = OverLimit(f"The request's URL and headers are over {limit_kb} KiB, which is the limit RAMET_MAX_HEADER_KB.")
    body = failure(error, 431).model_dump_json().encode()
    headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)

    class Bounded(HttpToolsProtocol):
        room: int | None = limit_kb * 1024
        """None within a body."""

        def data_received(self, data: bytes) -> None:
            if self.room is None:
                return super().data_received(data)
            fits, rest = data[: self.room], data[self.room :]
            self.room -= len(fits)
            super().data_received(fits)
            if not rest or self.transport.is_closing() or self.transport.get_protocol() is not self:
                return None
            if self.room != 0:
                return self.data_received(rest)
            self.transport.write(STATUS_LINE[431] + headers + body)
            return self.transport.close()

        def on_headers_complete(self) -> None:
            self.room = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self.room = limit_kb * 1024
            super().on_message_complete()

    return Bounded
