"""One request to a server in a sandbox and its response, both streamed. After a WebSocket's upgrade, raw bytes."""

import asyncio

import h11
from starlette.types import Receive, Send

from controlplane.gateway.guest_tls import TlsTunnel
from controlplane.gateway.headers import response_headers
from controlplane.gateway.tunnel import Tunnel
from ramet.errors import RametError
from ramet.traffic_wire import PortFailed

# For the server to read what a WebSocket's client sent last.
LAST_WORDS_S = 5


class Relay:
    def __init__(self, pipe: Tunnel | TlsTunnel, receive: Receive, send: Send, max_head_kb: int) -> None:
        self._pipe, self._receive, self._send, self._max_head_kb = pipe, receive, send, max_head_kb
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=max_head_kb * 1024)
        self._started = self._upgraded = self._server_finished = False

    async def run(self, request: h11.Request, *, upgrade: bool) -> bool:
        """Says whether the client got a whole response. Raises only if it has got nothing."""
        sending = asyncio.create_task(self._send_upgrade(request) if upgrade else self._send_request(request))
        answering = asyncio.create_task(self._return_response())
        try:
            await asyncio.wait([sending, answering], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                sending.result()
                if self._upgraded:
                    await asyncio.wait([answering], timeout=LAST_WORDS_S)
            if not answering.done():
                return False
            answering.result()
        except RametError:
            if self._started:
                return False  # A response that is left unfinished cuts the client's connection.
            raise
        finally:
            sending.cancel()
            answering.cancel()
        return True

    def _encode(self, *events: h11.Event) -> bytes:
        return b"".join(self._http.send(event) or b"" for event in events)

    async def _send_request(self, request: h11.Request) -> None:
        """Returns when the client hangs up."""
        await self._pipe.write(self._encode(request))
        while (message := await self._receive())["type"] == "http.request":
            last = not message.get("more_body")
            data = [h11.Data(message["body"])] if message.get("body") else []
            await self._pipe.write(self._encode(*data, *([h11.EndOfMessage()] if last else [])), last=last)

    async def _send_upgrade(self, request: h11.Request) -> None:
        await self._pipe.write(self._encode(request, h11.EndOfMessage()))
        while (message := await self._receive())["type"] == "http.request":
            await self._pipe.write(message["body"])
        await self._pipe.write(b"", last=True)

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(data := await self._pipe.read())
                self._server_finished = not data
        except h11.RemoteProtocolError as error:
            if self._server_finished:
                cause = "hung up before it had answered"
            elif error.error_status_hint == 431:
                cause = f"sent over {self._max_head_kb} KiB of headers, which is the limit RAMET_MAX_HEADER_KB"
            else:
                cause = "did not answer in HTTP/1. If it speaks HTTPS, name its port in https_ports"
            raise PortFailed(f"The server in the sandbox {cause}.") from None
        return event

    async def _start(self, response: h11.Response | h11.InformationalResponse) -> None:
        headers = response_headers(response)
        self._started = True
        await self._send({"type": "http.response.start", "status": response.status_code, "headers": headers})

    async def _pass_on(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _return_response(self) -> None:
        while not isinstance(event := await self._next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                await self._pass_on(bytes(event.data))
            elif isinstance(event, h11.Response):
                await self._start(event)
            elif not isinstance(event, h11.InformationalResponse):
                raise PortFailed("The server in the sandbox hung up before it had answered.")
            elif event.status_code == 101:
                await self._start(event)
                self._upgraded = True
                await self._pass_on(self._http.trailing_data[0])
                while data := await self._pipe.read():
                    await self._pass_on(data)
                break
        await self._send({"type": "http.response.body", "body": b""})
