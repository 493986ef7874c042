"""A connection to a port of a sandbox, through its host agent. ramet/traffic_wire.py describes it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from starlette.types import Message, Scope

from controlplane.gateway.address import Address
from controlplane.hosts import Host, error_in
from ramet.errors import HostUnreachable
from ramet.tasks import log_failure
from ramet.traffic_wire import FRAME, TUNNEL_PREFIX, Carries


class Tunnel:
    """Each direction holds one message at most, so a slow reader slows the writer."""

    def __init__(self) -> None:
        self._outgoing, self._incoming = asyncio.Queue[Message](1), asyncio.Queue[Message | None](1)
        self._writing = asyncio.Lock()
        self._frames = bytearray()
        self._writable = self._readable = True

    async def carry(self, host: Host, scope: Scope) -> None:
        try:
            await host.forward(scope, self._outgoing.get, self._incoming.put)
        except Exception as error:
            log_failure("a tunnel to a sandbox", error)
        self._writable = False
        with suppress(asyncio.QueueEmpty):
            self._outgoing.get_nowait()  # Frees a writer that waits.
        await self._incoming.put(None)

    async def _next(self) -> Message:
        if (message := await self._incoming.get()) is None:
            self._incoming.put_nowait(None)
            raise HostUnreachable("The host agent stopped while it carried a connection to the sandbox.")
        if message["type"] == "http.response.body":
            self._frames += message.get("body", b"")
            self._readable = message.get("more_body", False)
        return message

    async def connected(self) -> None:
        if (status := (await self._next())["status"]) != 200:
            while self._readable:
                await self._next()
            raise error_in(status, bytes(self._frames))

    async def read(self) -> bytes:
        """Empty once the server has finished sending."""
        while True:
            if len(self._frames) >= FRAME.size:
                kind, size = FRAME.unpack_from(self._frames)
                if len(self._frames) >= (end := FRAME.size + size):
                    payload = bytes(self._frames[FRAME.size : end])
                    del self._frames[:end]
                    if kind != Carries.DATA:
                        raise error_in(502, payload)
                    if payload:
                        return payload
                    continue
            if not self._readable:
                return b""
            await self._next()

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Never fails: if the connection is gone, `read` says why."""
        async with self._writing:
            if self._writable and (data or last):
                self._writable = not last
                await self._outgoing.put({"type": "http.request", "body": data, "more_body": not last})


@asynccontextmanager
async def dial(host: Host, address: Address, *, loopback: bool, half_close: bool) -> AsyncIterator[Tunnel]:
    """With `half_close` the server is told of the last write."""
    path = f"{TUNNEL_PREFIX}{address.sandbox_id}/{address.port}"
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "raw_path": path.encode(),
        "query_string": f"loopback={loopback}&half_close={half_close}".encode(),
        "headers": [(b"transfer-encoding", b"chunked")],
    }
    tunnel = Tunnel()
    carrying = asyncio.create_task(tunnel.carry(host, scope))
    try:
        await tunnel.connected()
        yield tunnel
    finally:
        carrying.cancel()
