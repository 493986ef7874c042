"""The REST API, put together from its groups of routes."""

from fastapi import Depends, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from controlplane.api import audit, dashboard, history, hosts, rollouts, routes, runs, sharing, teams, templates
from controlplane.auth import Keys, check_admin
from controlplane.limits import RequestRate
from controlplane.moves import api as moves
from controlplane.plane import Plane
from controlplane.templates.service import Templates
from ramet.keys import ADMIN_HEADER
from ramet.web import new_app


def create_api(plane: Plane, domain: str) -> ASGIApp:
    keys, catalogue = Keys(plane.database, plane.settings.key_cache_s), Templates(plane)
    rate = RequestRate(plane.settings.max_requests_per_s)

    async def authenticate(request: Request) -> str:
        team_id = await keys.team_of(request.headers.get("x-api-key"))
        rate.count(team_id)
        return team_id

    async def admin(request: Request) -> None:
        check_admin(plane.settings, request.headers.get(ADMIN_HEADER))

    api = new_app("Ramet", plane.settings.max_request_kb * 1024, "RAMET_MAX_REQUEST_KB")
    api.include_router(history.routes(plane, authenticate))  # First, or /sandboxes/metrics would name a sandbox.
    api.include_router(routes.routes(plane, catalogue, authenticate, domain))
    api.include_router(templates.routes(plane, catalogue, authenticate))
    for group in (rollouts, runs, audit, dashboard):
        api.include_router(group.routes(plane, authenticate))
    api.include_router(hosts.routes(plane), dependencies=[Depends(admin)])
    api.include_router(teams.routes(plane, keys), dependencies=[Depends(admin)])
    api.include_router(sharing.admin_routes(catalogue.collection), dependencies=[Depends(admin)])
    api.include_router(sharing.routes(plane, authenticate))
    api.include_router(moves.routes(plane), dependencies=[Depends(admin)])
    uploads = templates.upload_app(plane, catalogue)

    @api.get("/health")
    async def health() -> Response:
        return Response(status_code=204)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (uploads if scope["path"].startswith(templates.UPLOAD_PREFIX) else api)(scope, receive, send)

    return app
