"""The REST API, put together from its groups of routes."""

from fastapi import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from controlplane.api import routes, templates
from controlplane.auth import Keys
from controlplane.plane import Plane
from controlplane.templates.service import Templates
from ramet.web import new_app

MAX_BODY_BYTES = 1 << 20


def create_api(plane: Plane, domain: str) -> ASGIApp:
    keys, catalogue = Keys(plane.database), Templates(plane)

    async def authenticate(request: Request) -> str:
        return await keys.team_of(request.headers.get("x-api-key"))

    api = new_app("Ramet", MAX_BODY_BYTES)
    api.include_router(routes.routes(plane, catalogue, authenticate, domain))
    api.include_router(templates.routes(plane, catalogue, authenticate))
    uploads = templates.upload_app(plane, catalogue)

    @api.get("/health")
    async def health() -> Response:
        return Response(status_code=204)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (uploads if scope["path"].startswith(templates.UPLOAD_PREFIX) else api)(scope, receive, send)

    return app
