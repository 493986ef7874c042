"""The agent's HTTP API: the control plane's calls, and the sandbox traffic that its gateway passes on."""

import hmac

from fastapi import APIRouter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hostagent.agent import HostAgent
from hostagent.envd.app import SandboxProtocol
from ramet.errors import Unauthenticated
from ramet.web import error_response, new_app
from ramet.wire import (
    AGENT_PREFIX,
    AGENT_TOKEN_HEADER,
    SANDBOX_ID_HEADER,
    BaseTemplate,
    Capture,
    Identifier,
    Report,
    SetNetwork,
    SnapshotStatus,
    Start,
)

MAX_BODY_BYTES = 16 << 20


def _routes(agent: HostAgent) -> APIRouter:
    router = APIRouter(prefix=AGENT_PREFIX)

    @router.put("/sandboxes/{sandbox_id}", status_code=204)
    async def start(sandbox_id: Identifier, request: Start) -> None:
        await agent.start(sandbox_id, request)

    @router.post("/sandboxes/{sandbox_id}/captures", status_code=204)
    async def capture(sandbox_id: Identifier, request: Capture) -> None:
        await agent.capture(sandbox_id, request)

    @router.put("/sandboxes/{sandbox_id}/network", status_code=204)
    async def set_network(sandbox_id: Identifier, request: SetNetwork) -> None:
        await agent.set_network(sandbox_id, request)

    @router.delete("/sandboxes/{sandbox_id}", status_code=204)
    async def stop(sandbox_id: Identifier, epoch: int) -> None:
        await agent.runs.kill(sandbox_id, epoch)

    @router.get("/snapshots/{snapshot_id}")
    async def snapshot_status(snapshot_id: Identifier) -> SnapshotStatus:
        return SnapshotStatus(durable=agent.storage.snapshots.is_durable(snapshot_id))

    @router.delete("/snapshots/{snapshot_id}", status_code=204)
    async def delete_snapshot(snapshot_id: Identifier) -> None:
        await agent.delete_snapshot(snapshot_id)

    @router.get("/base-template")
    async def base_template() -> BaseTemplate:
        return BaseTemplate(snapshot_id=agent.base_template.id, resources=agent.base_template.resources)

    @router.get("/report")
    async def report() -> Report:
        return agent.report()

    return router


def create_app(agent: HostAgent, token: str) -> ASGIApp:
    calls = new_app("Ramet host agent", MAX_BODY_BYTES)
    calls.include_router(_routes(agent))
    sandbox_traffic = SandboxProtocol(agent)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not hmac.compare_digest(headers.get(AGENT_TOKEN_HEADER, "").encode(), token.encode()):
            await error_response(Unauthenticated("The agent token is missing or wrong."))(scope, receive, send)
        elif SANDBOX_ID_HEADER in headers:
            await sandbox_traffic(scope, receive, send)
        else:
            await calls(scope, receive, send)

    return app
