"""The agent's HTTP API: the control plane's calls, and the sandbox traffic that its gateway passes on."""

from collections.abc import Mapping
from copy import copy
from functools import partial

from fastapi import APIRouter
from starlette.datastructures import Headers, QueryParams
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from hostagent.agent import HostAgent
from hostagent.builds import api as builds_api
from hostagent.envd.access import invalid_signature
from hostagent.envd.app import SandboxProtocol
from hostagent.owner import FILE_NAME, for_its_owner
from hostagent.ports import tunnel
from hostagent.routes import routes
from hostagent.sandbox import Sandbox
from hostagent.tokens import has_token
from ramet.build_wire import BUILD_PREFIX
from ramet.errors import SandboxGone, Unauthenticated
from ramet.finding_wire import FIND_PATH, Answers, Found, Questions
from ramet.signatures import signed_by
from ramet.telemetry.requests import Observed
from ramet.traffic_wire import ABSENT_HEADER, PING_PATH, TUNNEL_PREFIX
from ramet.web import error_response, new_app
from ramet.wire import AGENT_PREFIX, SANDBOX_ID_HEADER, Pauses, Report

MAX_BODY_BYTES = 16 << 20


async def _running(agent: HostAgent, sandbox_id: str, *, outwait_pause: bool = True) -> Sandbox:
    """A request that a pause would swallow waits here untouched, so that the gateway can repeat it after a resume."""
    if outwait_pause:
        await agent.wait_for_pause(sandbox_id)
    run = agent.runs.find(sandbox_id)
    sandbox = run.sandbox
    if sandbox.gone:
        raise copy(sandbox.gone)
    sandbox.activity.note_request()
    agent.runs.crew.offer(sandbox, run.access_token)  # Whatever kept it from its worker may be over.
    return sandbox


def _signer(agent: HostAgent, method: str, query: Mapping[str, str]) -> str | None:
    runs = agent.runs.running.items()
    return next((name for name, run in runs if signed_by(run.access_token, method, query)), None)


def _addressed(agent: HostAgent, request: Request) -> tuple[Sandbox, str]:
    sandbox_id = request.headers.get(SANDBOX_ID_HEADER)
    if sandbox_id is None:  # With E2B_SANDBOX_URL a signed URL names no sandbox.
        if "signature" not in request.query_params:
            raise Unauthenticated("The URL is not signed, and neither its host nor E2b-Sandbox-Id names a sandbox.")
        if (sandbox_id := _signer(agent, request.method, request.query_params)) is None:
            raise invalid_signature()
    run = agent.runs.find(sandbox_id)
    return run.sandbox, run.access_token


def _cluster_routes(agent: HostAgent) -> APIRouter:
    router = APIRouter()

    @router.get(PING_PATH, status_code=204)
    async def ping() -> None:
        pass

    @router.get(f"{AGENT_PREFIX}/brief-report")
    async def brief_report() -> Report:
        return agent.report().model_copy(update={"ended": {}})

    @router.get(f"{AGENT_PREFIX}/pauses")
    async def pauses() -> Pauses:
        return Pauses(latest=agent.runs.pauses)

    @router.post(AGENT_PREFIX + FIND_PATH)
    async def find(questions: Questions) -> Answers:
        found = {}
        for number, sought in enumerate(questions.sought):
            name = sought if isinstance(sought, str) else _signer(agent, sought.method, dict(sought.query))
            if name and (run := agent.runs.running.get(name)) and not run.sandbox.gone:
                found[number] = Found(sandbox_id=name, epoch=run.epoch)
        return Answers(found=found)

    return router


def create_app(agent: HostAgent, token: str | None) -> ASGIApp:
    """With no token, it must be served over mutual TLS alone."""
    calls = new_app("Ramet host agent", MAX_BODY_BYTES)
    calls.include_router(routes(agent))
    calls.include_router(_cluster_routes(agent))
    builds, protocol = builds_api.create_app(agent.builds), SandboxProtocol(partial(_addressed, agent), agent.settings)

    async def to_agent(scope: Scope, receive: Receive, send: Send) -> None:
        await (builds if scope["path"].startswith(BUILD_PREFIX) else calls)(scope, receive, send)

    commands = (
        to_agent if token is None else for_its_owner(to_agent, agent.settings.home / FILE_NAME, agent.runs.running)
    )

    async def to_sandbox(sandbox_id: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if sandbox_id is not None:
                await _running(agent, sandbox_id, outwait_pause=scope["path"].lstrip("/") != "health")
        except SandboxGone as gone:
            response = error_response(gone, 502)
            response.headers[ABSENT_HEADER] = "true"
            await response(scope, receive, send)
        else:
            await protocol(scope, receive, send)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not has_token(headers, token):
            await error_response(Unauthenticated("The agent token is missing or wrong."))(scope, receive, send)
        # These two come first, since all that a client sends through the gateway has one of the two marks.
        elif SANDBOX_ID_HEADER in headers:
            await to_sandbox(headers[SANDBOX_ID_HEADER], scope, receive, send)
        elif scope["path"] == "/files":
            await to_sandbox(_signer(agent, scope["method"], QueryParams(scope["query_string"])), scope, receive, send)
        elif scope["path"].startswith(TUNNEL_PREFIX):
            await tunnel.serve(partial(_running, agent), scope, receive, send)
        else:
            await commands(scope, receive, send)

    return Observed(app, "hostagent", agent.settings)
