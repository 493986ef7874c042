"""One origin for everything: the gateway takes what is addressed to a sandbox, and the REST API the rest."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from controlplane.api.routes import routes
from controlplane.plane import Plane
from ramet.errors import Unsupported
from ramet.web import new_app
from ramet.wire import SANDBOX_ID_HEADER

MAX_BODY_BYTES = 1 << 20


def create_app(plane: Plane, domain: str) -> ASGIApp:
    api = new_app("Ramet", MAX_BODY_BYTES)
    api.include_router(routes(plane, domain))

    @api.get("/health")
    async def health() -> Response:
        return Response(status_code=204)

    @api.api_route("/files", methods=["GET", "POST"], include_in_schema=False)
    async def signed_url() -> None:
        raise Unsupported.feature("signed file URLs (download_url, upload_url)")

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await (plane.host.forward if SANDBOX_ID_HEADER in Headers(scope=scope) else api)(scope, receive, send)

    return app
