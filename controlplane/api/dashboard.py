"""The dashboard's files, and the routes that only it uses. Its files hold no data, so they need no key."""

from importlib.resources import files
from typing import Annotated

from fastapi import APIRouter, Depends
from fastapi.responses import JSONResponse, RedirectResponse, Response
from sqlalchemy import Connection

from controlplane.api import template_views
from controlplane.api.common import Authenticate, Limit, NextToken, paged
from controlplane.api.views import Json
from controlplane.db import builds, events, quotas
from controlplane.db.builds import BuildRow
from controlplane.db.pages import Paging
from controlplane.plane import Plane
from ramet.audit_wire import API_PREFIX
from ramet.errors import NotFound

PATH = "/dashboard/"
SAMPLES = 500
TIMED_KINDS = ("created", "forked", "resumed", "paused", "snapshot_taken", "command")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def _overview(db: Connection, team_id: str) -> Json:
    latencies = {kind: events.durations(db, team_id, kind, SAMPLES) for kind in TIMED_KINDS}
    return {"team": team_id, "usage": quotas.usage(db, team_id).model_dump(), "latencies": latencies}


def _build(found: tuple[BuildRow, str | None]) -> Json:
    row, name = found
    about = {"templateID": row.template_id, "name": name, "tags": row.tags, "image": row.source, "host": row.host_id}
    return template_views.build(row) | about | {"error": row.failure and row.failure.message}


def routes(plane: Plane, authenticate: Authenticate) -> APIRouter:
    router = APIRouter()
    Team = Annotated[str, Depends(authenticate)]
    assets = {each.name: each for each in (files("controlplane") / "dashboard").iterdir()}

    @router.get("/", include_in_schema=False)
    @router.get(PATH.rstrip("/"), include_in_schema=False)
    async def to_dashboard() -> Response:
        return RedirectResponse(PATH)

    @router.get(PATH + "{name:path}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if (name := name or "index.html") not in assets:
            raise NotFound("The dashboard has no such file.")
        return Response(assets[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    @router.get(f"{API_PREFIX}/overview")
    async def overview(team: Team) -> JSONResponse:
        return JSONResponse(await plane.database.read(_overview, team))

    @router.get(f"{API_PREFIX}/builds")
    async def list_builds(team: Team, limit: Limit = 100, token: NextToken = None) -> JSONResponse:
        return paged(await plane.database.read(builds.page_of_team, team, Paging(limit, token)), _build)

    return router
