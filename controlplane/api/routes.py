"""The routes for sandboxes and snapshots. Success statuses are exact: the SDK does not parse a 200 where 201 is due."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import JSONResponse
from pydantic import AwareDatetime

from controlplane.api import requests, views
from controlplane.api.common import Authenticate, Limit, NextToken, paged
from controlplane.db import catalogue, sandboxes
from controlplane.db.pages import Paging
from controlplane.lifecycle import Lifecycle, NewSandbox
from controlplane.names import Reference
from controlplane.plane import Plane
from controlplane.states import State
from controlplane.templates.service import Templates
from ramet.errors import HostUnreachable, InvalidRequest, RametError, Unsupported
from ramet.web import failure

MAX_METADATA_FILTERS = 100

_NOT_BUILT = {
    "/sandboxes/{sandbox_id}/metrics": "sandbox metrics (get_metrics)",
    "/sandboxes/{sandbox_id}/logs": "sandbox logs",
    "/sandboxes/{sandbox_id}/paused-retention": "paused retention (set_paused_retention)",
    "/volumes{rest:path}": "volumes",
    "/volumecontent{rest:path}": "volumes",
    "/secrets{rest:path}": "secrets",
}


def _metadata_filter(encoded: str) -> dict[str, str]:
    """A query string inside the query, whose keys and values the SDK has quoted once more."""
    try:
        pairs = parse_qsl(encoded, keep_blank_values=True, strict_parsing=True, max_num_fields=MAX_METADATA_FILTERS)
    except ValueError:
        raise InvalidRequest(f"metadata must be up to {MAX_METADATA_FILTERS} key=value pairs, joined by &.") from None
    return {unquote(key): unquote(value) for key, value in pairs}


def _refusal(feature: str) -> Callable[[], object]:
    async def refuse() -> None:
        raise Unsupported.feature(feature)

    return refuse


def routes(plane: Plane, templates: Templates, authenticate: Authenticate, domain: str) -> APIRouter:
    lifecycle = Lifecycle(plane)
    Team = Annotated[str, Depends(authenticate)]
    router = APIRouter()

    # Older SDKs use these two routes without /v2.
    @router.post("/sandboxes", status_code=201)
    @router.post("/v2/sandboxes", status_code=201)
    async def create(team: Team, body: requests.Create, request: Request) -> JSONResponse:
        if "idempotency-key" in request.headers:
            raise Unsupported.feature("idempotency keys (Idempotency-Key)")
        wanted = NewSandbox(
            template=body.template_id,
            timeout_s=body.timeout,
            metadata=body.metadata,
            envs=body.env_vars,
            cpu_count=body.cpu_count,
            memory_mb=body.memory_mb,
            from_disk=requests.BOOT_KEY in body.metadata,
            network=body.network.policy(body.allow_internet_access),
        )
        return JSONResponse(views.connection(await lifecycle.create(team, wanted), domain), 201)

    @router.post("/sandboxes/{sandbox_id}/connect")
    @router.post("/v2/sandboxes/{sandbox_id}/connect")
    async def connect(team: Team, sandbox_id: str, body: requests.Connect | None = None) -> JSONResponse:
        body = body or requests.Connect()
        row, resumed = await lifecycle.connect(team, sandbox_id, body.timeout, reboot=not body.memory)
        return JSONResponse(views.connection(row, domain), 201 if resumed else 200)

    @router.get("/v2/sandboxes")
    async def list_sandboxes(
        team: Team,
        state: Annotated[str, Query(pattern=r"^(running|paused)(,(running|paused))*$")] = "running,paused",
        metadata: str = "",
        template: str | None = None,
        started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
        order: Literal["asc", "desc"] = "desc",
        limit: Limit = 100,
        token: NextToken = None,
    ) -> JSONResponse:
        reference = Reference.parse(template or "")
        after = (started_after - views.UNIX_EPOCH) // timedelta(microseconds=1) if started_after else None
        wanted = sandboxes.Filter(
            state.split(","), _metadata_filter(metadata), reference.name if reference else template, after
        )
        page = await plane.database.run(sandboxes.page, team, wanted, Paging(limit, token, order == "desc"))
        return paged(page, views.listed)

    @router.get("/sandboxes/{sandbox_id}")
    async def get_info(team: Team, sandbox_id: str) -> JSONResponse:
        row = await lifecycle.get(team, sandbox_id)
        detail = views.detail(row, domain)
        if row.state == State.PAUSED and row.snapshot_id:
            with suppress(HostUnreachable):  # The database knows all the rest.
                if status := await plane.host.snapshot_status(row.snapshot_id):
                    detail["rametStorage"] = "durable" if status.durable else "local"
        return JSONResponse(detail)

    @router.delete("/sandboxes/{sandbox_id}", status_code=204)
    async def kill(team: Team, sandbox_id: str) -> None:
        await lifecycle.kill(team, sandbox_id)

    @router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
    async def set_timeout(team: Team, sandbox_id: str, body: requests.SetTimeout) -> None:
        await lifecycle.set_timeout(team, sandbox_id, body.timeout)

    @router.put("/sandboxes/{sandbox_id}/network", status_code=204)
    async def update_network(team: Team, sandbox_id: str, body: requests.UpdateNetwork) -> None:
        await lifecycle.update_network(team, sandbox_id, body.policy(body.allow_internet_access))

    @router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
    async def pause(team: Team, sandbox_id: str, body: requests.Pause | None = None) -> None:
        await lifecycle.pause(team, sandbox_id, require_answer=bool(body and body.require_healthy_guest))

    @router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
    async def fork(team: Team, sandbox_id: str, body: requests.Fork | None = None) -> JSONResponse:
        body = body or requests.Fork()
        results = [
            {"error": failure(child).model_dump()}
            if isinstance(child, RametError)
            else {"sandbox": views.connection(child, domain)}
            for child in await lifecycle.fork(team, sandbox_id, body.count, body.timeout)
        ]
        return JSONResponse(results, 201)

    @router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
    async def create_snapshot(team: Team, sandbox_id: str, body: requests.Snapshot | None = None) -> JSONResponse:
        return JSONResponse(
            views.snapshot(await lifecycle.snapshot(team, sandbox_id, body.name if body else None)), 201
        )

    @router.get("/snapshots")
    async def list_snapshots(
        team: Team,
        sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
        name: str | None = None,
        limit: Limit = 100,
        token: NextToken = None,
    ) -> JSONResponse:
        return paged(
            await plane.database.run(catalogue.page, team, sandbox_id, name, Paging(limit, token)), views.snapshot
        )

    for path, feature in _NOT_BUILT.items():
        router.add_api_route(
            path, _refusal(feature), methods=["GET", "POST", "PUT", "PATCH", "DELETE"], include_in_schema=False
        )
    return router
