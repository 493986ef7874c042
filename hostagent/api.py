"""The agent's HTTP API: the control plane's calls, and the sandbox traffic that its gateway passes on."""

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hostagent.agent import HostAgent
from hostagent.builds import api as builds_api
from hostagent.envd.app import SandboxProtocol
from hostagent.routes import routes
from ramet.build_wire import BUILD_PREFIX
from ramet.errors import Unauthenticated
from ramet.web import error_response, new_app
from ramet.wire import AGENT_TOKEN_HEADER, SANDBOX_ID_HEADER

MAX_BODY_BYTES = 16 << 20


def create_app(agent: HostAgent, token: str) -> ASGIApp:
    calls = new_app("Ramet host agent", MAX_BODY_BYTES)
    calls.include_router(routes(agent))
    builds, sandbox_traffic = builds_api.create_app(agent.builds), SandboxProtocol(agent)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not hmac.compare_digest(headers.get(AGENT_TOKEN_HEADER, "").encode(), token.encode()):
            await error_response(Unauthenticated("The agent token is missing or wrong."))(scope, receive, send)
        elif SANDBOX_ID_HEADER in headers or scope["path"] == "/files":
            await sandbox_traffic(scope, receive, send)
        else:
            await (builds if scope["path"].startswith(BUILD_PREFIX) else calls)(scope, receive, send)

    return app
