"""The control plane's side of the host agent's API."""

import httpx
from starlette.types import ASGIApp, Receive, Scope, Send

from ramet import errors
from ramet.wire import (
    AGENT_PREFIX,
    AGENT_TOKEN_HEADER,
    BaseTemplate,
    Capture,
    Failure,
    Message,
    Report,
    SetNetwork,
    SnapshotStatus,
    Start,
)


class Host:
    """`agent` is whatever carries HTTP to the host agent. In one process that is the agent's own application."""

    def __init__(self, host_id: str, agent: ASGIApp, token: str) -> None:
        self.id = host_id
        self._agent, self._token = agent, token
        self._client = httpx.AsyncClient(
            transport=httpx.ASGITransport(agent),
            base_url=f"http://{host_id}{AGENT_PREFIX}",
            headers={AGENT_TOKEN_HEADER: token, "content-type": "application/json"},
            trust_env=False,
        )

    async def _call(self, method: str, path: str, message: Message | None = None) -> bytes:
        response = await self._client.request(method, path, content=message.model_dump_json() if message else None)
        if response.is_error:
            failure = Failure.model_validate_json(response.content)
            raise errors.from_code(failure.error_code, failure.message)
        return response.content

    async def start(self, sandbox_id: str, request: Start) -> None:
        await self._call("PUT", f"/sandboxes/{sandbox_id}", request)

    async def capture(self, sandbox_id: str, request: Capture) -> None:
        await self._call("POST", f"/sandboxes/{sandbox_id}/captures", request)

    async def set_network(self, sandbox_id: str, request: SetNetwork) -> None:
        await self._call("PUT", f"/sandboxes/{sandbox_id}/network", request)

    async def base_template(self) -> BaseTemplate:
        return BaseTemplate.model_validate_json(await self._call("GET", "/base-template"))

    async def stop(self, sandbox_id: str, epoch: int) -> None:
        await self._call("DELETE", f"/sandboxes/{sandbox_id}?epoch={epoch}")

    async def snapshot_status(self, snapshot_id: str) -> SnapshotStatus | None:
        try:
            return SnapshotStatus.model_validate_json(await self._call("GET", f"/snapshots/{snapshot_id}"))
        except errors.NotFound:
            return None

    async def delete_snapshot(self, snapshot_id: str) -> None:
        await self._call("DELETE", f"/snapshots/{snapshot_id}")

    async def report(self) -> Report:
        return Report.model_validate_json(await self._call("GET", "/report"))

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass on a request to one of the host's sandboxes."""
        name = AGENT_TOKEN_HEADER.encode()
        headers = [header for header in scope["headers"] if header[0] != name]
        await self._agent({**scope, "headers": [*headers, (name, self._token.encode())]}, receive, send)

    async def close(self) -> None:
        await self._client.aclose()
