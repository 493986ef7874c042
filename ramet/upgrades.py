"""Hands a WebSocket's connection to an ASGI application as bytes, which is what a proxy needs.

uvicorn would end the WebSocket itself, and with it its extensions, pings and flow control. Here the application gets
an ordinary HTTP request with no body, marked with the extension UPGRADE. Once it has answered 101, further
`http.request` events are what the client sends, and `http.response.body` events go to it as they are.
"""

import asyncio
from typing import Any, cast
from urllib.parse import unquote

from starlette.types import Message
from uvicorn import Config
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE
from uvicorn.protocols.utils import get_local_addr, get_remote_addr, is_ssl
from uvicorn.server import ServerState

from ramet.tasks import log_failure

UPGRADE = "ramet.upgrade"
_ANNOUNCES_A_BODY = (b"content-length:", b"transfer-encoding:")


class Upgrade(asyncio.Protocol):
    """For uvicorn's `ws` option. Its first data is the request's head, which uvicorn has parsed and written anew."""

    def __init__(self, config: Config, server_state: ServerState, app_state: dict[str, Any]) -> None:
        self._app, self._server = config.loaded_app, server_state
        self._buffer, self._changed = bytearray(), asyncio.Event()
        self._begun = self._asked = self._upgraded = self._lost = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._flow = FlowControl(self.transport)
        self._server.connections.add(cast(Any, self))

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(cast(Any, self))
        self._lost = True
        self._flow.resume_writing()
        self._changed.set()

    def shutdown(self) -> None:
        self.transport.close()

    def pause_writing(self) -> None:
        self._flow.pause_writing()

    def resume_writing(self) -> None:
        self._flow.resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._begun:
            self._buffer += data
            self._changed.set()
            if len(self._buffer) > HIGH_WATER_LIMIT:
                self._flow.pause_reading()
        else:
            self._begun = True
            task = asyncio.create_task(self._serve(data))
            self._server.tasks.add(task)
            task.add_done_callback(self._server.tasks.discard)

    def _scope(self, head: bytes) -> dict[str, Any]:
        first, *lines = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
        method, target, _ = first.split(b" ")
        path, _, query = target.partition(b"?")
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "extensions": {UPGRADE: {}},
            "http_version": "1.1",
            "server": get_local_addr(self.transport),
            "client": get_remote_addr(self.transport),
            "scheme": "https" if is_ssl(self.transport) else "http",
            "method": method.decode(),
            "root_path": "",
            "path": unquote(path.decode("latin-1")),
            "raw_path": path,
            "query_string": query,
            "headers": [line.partition(b": ")[::2] for line in lines if not line.startswith(_ANNOUNCES_A_BODY)],
        }

    async def _serve(self, head: bytes) -> None:
        try:
            await self._app(self._scope(head), self._receive, self._send)
        except Exception as error:
            log_failure("a WebSocket", error)
        finally:
            self.transport.close()

    async def _receive(self) -> Message:
        if not self._asked:
            self._asked = True
            return {"type": "http.request", "body": b""}
        while not (self._upgraded and self._buffer):
            if self._lost:
                return {"type": "http.disconnect"}
            self._changed.clear()
            await self._changed.wait()
        data, self._buffer = bytes(self._buffer), bytearray()
        if not self._lost:
            self._flow.resume_reading()
        return {"type": "http.request", "body": data, "more_body": True}

    async def _send(self, message: Message) -> None:
        await self._flow.drain()
        if self.transport.is_closing():
            return
        if message["type"] == "http.response.start":
            self._upgraded = message["status"] == 101
            self._changed.set()
            # Any other answer ends with the connection, and so needs no framing.
            headers = [*message.get("headers", ()), *([] if self._upgraded else [(b"connection", b"close")])]
            lines = [STATUS_LINE[message["status"]], *(b"%s: %s\r\n" % tuple(pair) for pair in headers), b"\r\n"]
            self.transport.write(b"".join(lines))
        else:
            self.transport.write(message.get("body", b""))
            if not message.get("more_body"):
                self.transport.close()
