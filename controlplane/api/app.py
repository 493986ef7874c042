"""One origin for everything: the gateway takes what is addressed to a sandbox, and the REST API the rest."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from controlplane.api.rest import create_api
from controlplane.gateway.address import Address, addressed
from controlplane.gateway.ports import Ports
from controlplane.gateway.presence import Presence
from controlplane.gateway.protocol import Protocol
from controlplane.gateway.refusals import refusal
from controlplane.plane import Plane
from ramet.errors import InvalidRequest
from ramet.join_wire import CLUSTER_PREFIX
from ramet.telemetry.requests import Observed
from ramet.traffic_wire import PROTOCOL_PORT, RAW_PORT_PREFIX

PREFLIGHT_KEPT_S = 7200


def _for_browsers(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """No cookie or other credential of a browser's own means anything here, so a page gains nothing by its visitor."""
    cors = CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"], max_age=PREFLIGHT_KEPT_S
    )

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        await (cors if any(name == b"origin" for name, _ in scope["headers"]) else app)(scope, receive, send)

    return either


def create_app(plane: Plane, domain: str) -> ASGIApp:
    api, presence = create_api(plane, domain), Presence(plane)
    protocol, ports = Protocol(plane.fleet, presence), Ports(plane, presence, domain)

    async def own(scope: Scope, receive: Receive, send: Send) -> None:
        address: Address | None = scope["ramet.address"]
        # A signed file URL may name no sandbox.
        if address is None and scope["path"] != "/files":
            door = plane.fleet.door if scope["path"].startswith(CLUSTER_PREFIX) else None
            return await (door or api)(scope, receive, send)
        try:
            if address and scope["path"].startswith(RAW_PORT_PREFIX):
                return await ports.serve_raw(address.sandbox_id, scope, receive, send)
            await protocol.serve(address.sandbox_id if address else None, scope, receive, send)
        except Exception as error:
            await refusal(error, address)(scope, receive, send)

    own_with_cors = _for_browsers(own, plane.settings.cors_origins)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["ramet.address"] = address = addressed(Headers(scope=scope), domain)
        except InvalidRequest as error:
            return await refusal(error, None)(scope, receive, send)
        if address is None or address.port == PROTOCOL_PORT:
            return await own_with_cors(scope, receive, send)
        try:  # A server in a sandbox answers browsers for itself.
            await ports.serve(address, scope, receive, send)
        except Exception as error:
            await refusal(error, address)(scope, receive, send)

    return Observed(app, "controlplane", plane.settings)
