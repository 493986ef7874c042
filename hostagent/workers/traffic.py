"""A worker's HTTP: it serves the sandboxes that it was offered, and passes every other request on to the agent."""

import asyncio
import socket
from collections.abc import Mapping

import h11
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from hostagent.envd.app import SandboxProtocol
from hostagent.ports import tunnel
from hostagent.tokens import has_token
from hostagent.workers.calls import AgentSide
from hostagent.workers.channel import Channel
from hostagent.workers.tenant import Tenant
from ramet.config import Settings
from ramet.remote_agent import READ_BYTES, Connection, RemoteAgent, Streams
from ramet.telemetry.requests import Observed
from ramet.traffic_wire import sandbox_of
from ramet.web import answering_errors
from ramet.wire import SANDBOX_ID_HEADER

_TENANT = "ramet.tenant"


class _Detour(RemoteAgent):
    def __init__(self, channel: Channel) -> None:
        super().__init__("", 0)
        self._channel = channel

    def _worker_for(self, scope: Scope) -> None:
        return None

    async def _open(self, worker: int | None) -> Streams:
        ours, theirs = socket.socketpair()
        with theirs:
            self._channel.tell(AgentSide.take, theirs)
        return await asyncio.open_connection(sock=ours, limit=READ_BYTES)

    async def _exchange(self, connection: Connection, request: h11.Request, receive: Receive, send: Send) -> None:
        async def when_asked() -> Message:
            await connection.heard.wait()
            return await receive()

        # Reading would tell the gateway to send on, and it could then not repeat a request that the agent refuses.
        is_long = any(name == b"expect" for name, _ in request.headers)
        await super()._exchange(connection, request, when_asked if is_long else receive, send)


def _find(request: Request) -> tuple[Tenant, str]:
    tenant: Tenant = request.scope[_TENANT]
    return tenant, tenant.offer.access_token


class Traffic:
    """An ASGI application."""

    def __init__(self, channel: Channel, offered: Mapping[str, Tenant], settings: Settings, token: str | None) -> None:
        self._offered, self._token, self._detour = offered, token, _Detour(channel)
        self._protocol, self._served = SandboxProtocol(_find, settings), Observed(self._serve, "hostagent", settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tenant = self._offered.get(sandbox_of(scope) or "")
        if tenant and has_token(Headers(scope=scope), self._token) and not tenant.stands_still:
            with tenant.serving():
                await self._served({**scope, _TENANT: tenant}, receive, send)
        else:
            await answering_errors(self._detour, scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def find(_: str) -> Tenant:
            tenant: Tenant = scope[_TENANT]
            return tenant

        if SANDBOX_ID_HEADER in Headers(scope=scope):
            await self._protocol(scope, receive, send)
        else:
            await tunnel.serve(find, scope, receive, send)
