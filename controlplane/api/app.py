"""One origin for everything: the gateway takes what is addressed to a sandbox, and the REST API the rest."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from controlplane.api.rest import create_api
from controlplane.plane import Plane
from ramet.wire import SANDBOX_ID_HEADER


def create_app(plane: Plane, domain: str) -> ASGIApp:
    api = create_api(plane, domain)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # A signed file URL may name no sandbox.
        for_sandbox = SANDBOX_ID_HEADER in Headers(scope=scope) or scope["path"] == "/files"
        await (plane.host.forward if for_sandbox else api)(scope, receive, send)

    return app
