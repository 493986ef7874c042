"""The routes for sandboxes and snapshots. Success statuses are exact: the SDK does not parse a 200 where 201 is due."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Depends, Header, Query, Request
from fastapi.responses import JSONResponse
from pydantic import AwareDatetime
from starlette.requests import ClientDisconnect

from controlplane import limits
from controlplane.api import requests, views
from controlplane.api.common import Authenticate, Limit, NextToken, paged
from controlplane.db import catalogue, sandboxes, snapshots
from controlplane.db.database import microseconds_of
from controlplane.db.pages import Paging
from controlplane.lifecycle import Lifecycle
from controlplane.names import Reference
from controlplane.plane import Plane
from controlplane.starting import scheduler_of
from controlplane.states import State
from controlplane.templates.service import Templates
from ramet.errors import Conflict, InvalidRequest, NotFound, RametError, SandboxGone, Unsupported
from ramet.web import failure

MAX_METADATA_FILTERS = 100
UNPAGED_LIMIT = 10_000

IdempotencyKey = Annotated[str | None, Header(pattern=r"^[a-z0-9-]{1,255}$")]

_NOT_BUILT = {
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
    async def create(
        team: Team, body: requests.Create, request: Request, idempotency_key: IdempotencyKey = None
    ) -> JSONResponse:
        wanted = body.wanted(idempotency_key)
        limits.check(plane.settings, "max_metadata", "The number of metadata pairs", len(wanted.metadata))
        limits.check(plane.settings, "max_cpu_count", "cpuCount", wanted.cpu_count)
        limits.check(plane.settings, "max_disk_mb", "The disk's size in MiB", wanted.disk_mb)
        try:
            row = await lifecycle.create(team, wanted)
        except NotFound as missing:
            if isinstance(missing, SandboxGone):
                raise
            template = await templates.on_first_use(team, wanted.template)
            if await request.is_disconnected():  # Nobody would learn of the sandbox.
                raise ClientDisconnect from None
            row = await lifecycle.create(team, replace(wanted, template=template))
        return JSONResponse(views.connection(row, domain), 201)

    @router.post("/sandboxes/{sandbox_id}/connect")
    @router.post("/v2/sandboxes/{sandbox_id}/connect")
    async def connect(team: Team, sandbox_id: str, body: requests.Connect | None = None) -> JSONResponse:
        body = body or requests.Connect()
        limits.check(plane.settings, "max_cpu_count", "cpuCount", body.cpu_count)
        row, resumed = await lifecycle.connect(
            team, sandbox_id, body.timeout, reboot=not body.memory, cpu_count=body.cpu_count, memory_mb=body.memory_mb
        )
        return JSONResponse(views.connection(row, domain), 201 if resumed else 200)

    @router.post("/sandboxes/{sandbox_id}/resume", status_code=201)
    async def resume(team: Team, sandbox_id: str, body: requests.Resume | None = None) -> JSONResponse:
        if (response := await connect(team, sandbox_id, body)).status_code != 201:
            raise Conflict(f"Sandbox {sandbox_id} is running already.")
        return response

    @router.post("/sandboxes/{sandbox_id}/refreshes", status_code=204)
    async def refresh(team: Team, sandbox_id: str, body: requests.Refresh | None = None) -> None:
        await lifecycle.set_timeout(team, sandbox_id, (body or requests.Refresh()).duration, only_longer=True)

    @router.get("/sandboxes")
    async def list_running(team: Team, metadata: str = "") -> JSONResponse:
        wanted = sandboxes.Filter(["running"], _metadata_filter(metadata))
        page = await plane.database.read(sandboxes.page, team, wanted, Paging(UNPAGED_LIMIT, None))
        return paged(page, views.listed)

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
        if template:
            try:
                template = (await plane.database.read(catalogue.resolve, team, template)).template_id
            except NotFound:  # Sandboxes outlive their template, and still have its name.
                template = reference.name if (reference := Reference.parse(template)) else template
        after = microseconds_of(started_after) if started_after else None
        wanted = sandboxes.Filter(state.split(","), _metadata_filter(metadata), template, after)
        page = await plane.database.read(sandboxes.page, team, wanted, Paging(limit, token, order == "desc"))
        return paged(page, views.listed)

    @router.get("/sandboxes/{sandbox_id}")
    async def get_info(team: Team, sandbox_id: str) -> JSONResponse:
        row = await lifecycle.get(team, sandbox_id)
        detail = views.detail(row, domain)
        is_paused = row.state == State.PAUSED and not row.in_transit
        if is_paused and (snapshot := await plane.database.read(snapshots.get, row.snapshot_id)):
            detail |= {"pauseMode": "full" if snapshot.has_memory else "filesystem", "rametPause": row.end.value}
            if storage := await scheduler_of(plane).publisher.storage_of(snapshot):
                detail["rametStorage"] = storage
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
        body = body or requests.Pause()
        await lifecycle.pause(team, sandbox_id, memory=body.memory, require_answer=body.require_healthy_guest)

    @router.put("/sandboxes/{sandbox_id}/paused-retention", status_code=204)
    async def set_retention(team: Team, sandbox_id: str, body: requests.SetRetention) -> None:
        await lifecycle.set_retention(team, sandbox_id, body.paused_retention_seconds)

    @router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
    async def fork(team: Team, sandbox_id: str, body: requests.Fork | None = None) -> JSONResponse:
        body = body or requests.Fork()
        limits.check(plane.settings, "max_fork_count", "The fork's count", body.count)
        results = [
            {"error": failure(child).model_dump()}
            if isinstance(child, RametError)
            else {"sandbox": views.connection(child, domain)}
            for child in await lifecycle.fork(team, sandbox_id, body.count, body.timeout)
        ]
        return JSONResponse(results, 201)

    @router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
    async def create_snapshot(team: Team, sandbox_id: str, body: requests.Snapshot | None = None) -> JSONResponse:
        body = body or requests.Snapshot()
        tagged = await lifecycle.snapshot(team, sandbox_id, body.name, memory=body.memory)
        return JSONResponse(views.snapshot(tagged), 201)

    @router.get("/snapshots")
    async def list_snapshots(
        team: Team,
        sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
        name: str | None = None,
        limit: Limit = 100,
        token: NextToken = None,
    ) -> JSONResponse:
        return paged(
            await plane.database.read(catalogue.page, team, sandbox_id, name, Paging(limit, token)), views.snapshot
        )

    for path, feature in _NOT_BUILT.items():
        router.add_api_route(
            path, _refusal(feature), methods=["GET", "POST", "PUT", "PATCH", "DELETE"], include_in_schema=False
        )
    return router
