"""The control plane's side of the host agent's API."""

import asyncio

from pydantic import ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from controlplane.calling import call_app
from ramet import errors
from ramet.audit_wire import JournalPage
from ramet.blame import End
from ramet.telemetry.context import agent_headers
from ramet.web import answering_errors
from ramet.wire import (
    AGENT_PREFIX,
    AGENT_TOKEN_HEADER,
    CLUSTER_HEADER,
    BaseTemplate,
    Capture,
    Failure,
    Message,
    Pause,
    Pauses,
    Report,
    SetNetwork,
    SnapshotStatus,
    Start,
)

QUICK_CALL_S = 60
"""For what waits for no store and no guest."""


def error_in(status: int, body: bytes) -> errors.RametError:
    """The error that an answer of the agent holds."""
    try:
        failure = Failure.model_validate_json(body)
    except ValidationError:
        return errors.HostUnreachable(
            f"The host agent's port answered {status}, and not as an agent would. Check RAMET_AGENT_PORT."
        )
    if failure.error_code == errors.Unauthenticated.code:  # Passed on, it would blame the user's API key.
        return errors.HostUnreachable(
            "The host agent refuses the control plane's token. Give both the same RAMET_AGENT_TOKEN_FILE."
        )
    return errors.from_code(failure.error_code, failure.message, failure.code, failure.blame)


class Host:
    """`agent` is whatever carries HTTP to the host agent: its own application in one process, else a RemoteAgent.

    Any call may raise HostUnreachable, which leaves its outcome unknown.
    """

    def __init__(self, host_id: str, agent: ASGIApp, token: str | None, timeout_s: float | None = None) -> None:
        """A cluster's host has no token, since TLS says who calls, and has a deadline on every call."""
        self.id = host_id
        self._agent, self._timeout_s = agent, timeout_s
        self._proof = [(AGENT_TOKEN_HEADER.encode(), token.encode())] if token else []
        self._headers = dict([*self._proof, (b"content-type", b"application/json")])

    def speak_for(self, cluster_id: str) -> None:
        self._headers[CLUSTER_HEADER.encode()] = cluster_id.encode()

    async def call(self, method: str, path: str, message: Message | None = None, *, quick: bool = False) -> bytes:
        timeout_s = min(self._timeout_s, QUICK_CALL_S) if quick and self._timeout_s else self._timeout_s
        headers = [*self._headers.items(), *agent_headers()]
        content = message.model_dump_json().encode() if message else b""
        try:
            async with asyncio.timeout(timeout_s):
                status, body = await call_app(self._agent, method, AGENT_PREFIX + path, headers, content)
        except TimeoutError:
            raise errors.HostUnreachable(
                f"Host {self.id} did not answer in {timeout_s} s, so the request may or may not have been carried out."
            ) from None
        if status >= 400:
            raise error_in(status, body)
        return body

    async def start(self, sandbox_id: str, request: Start) -> None:
        await self.call("PUT", f"/sandboxes/{sandbox_id}", request)

    async def capture(self, sandbox_id: str, request: Capture) -> None:
        await self.call("POST", f"/sandboxes/{sandbox_id}/captures", request)

    async def call_off_pause(self, sandbox_id: str, epoch: int, snapshot_id: str) -> bool:
        """Says whether that was in time. If so the host refuses the pause, however late its request arrives."""
        try:
            await self.call("DELETE", f"/sandboxes/{sandbox_id}/pauses/{snapshot_id}?epoch={epoch}", quick=True)
        except (errors.Conflict, errors.SandboxGone, errors.StaleEpoch):
            return False
        return True

    async def set_network(self, sandbox_id: str, request: SetNetwork) -> None:
        await self.call("PUT", f"/sandboxes/{sandbox_id}/network", request)

    async def base_template(self) -> BaseTemplate:
        return BaseTemplate.model_validate_json(await self.call("GET", "/base-template", quick=True))

    async def stop(self, sandbox_id: str, epoch: int, end: End = End.KILLED) -> None:
        await self.call("DELETE", f"/sandboxes/{sandbox_id}?epoch={epoch}&end={end}", quick=True)

    async def snapshot_status(self, snapshot_id: str) -> SnapshotStatus | None:
        try:
            return SnapshotStatus.model_validate_json(await self.call("GET", f"/snapshots/{snapshot_id}"))
        except errors.NotFound:
            return None

    async def publish(self, snapshot_id: str) -> None:
        """Returns once the snapshot is in the blob store, where other hosts find it."""
        await self.call("POST", f"/snapshots/{snapshot_id}/publish")

    async def delete_snapshot(self, snapshot_id: str) -> None:
        await self.call("DELETE", f"/snapshots/{snapshot_id}")

    async def report(self) -> Report:
        return Report.model_validate_json(await self.call("GET", "/report", quick=True))

    async def brief_report(self) -> Report:
        """Without `ended`, which is most of a busy host's report and is seldom needed."""
        return Report.model_validate_json(await self.call("GET", "/brief-report", quick=True))

    async def pauses(self) -> dict[str, Pause]:
        try:
            return Pauses.model_validate_json(await self.call("GET", "/pauses", quick=True)).latest
        except errors.NotFound:  # An agent that keeps no such list.
            return {}

    async def journal(self, after: int, *, fresh: bool) -> JournalPage | None:
        """The host may then delete what comes before. With `fresh` it first hears its workers out."""
        try:
            answer = await self.call("GET", f"/journal?after={after}&fresh={fresh}", quick=True)
        except errors.NotFound:  # An agent that keeps none.
            return None
        return JournalPage.model_validate_json(answer)

    async def relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass on a request to one of the host's sandboxes. It may raise within the response."""
        name = AGENT_TOKEN_HEADER.encode()
        headers = [header for header in scope["headers"] if header[0] != name]
        await self._agent({**scope, "headers": [*headers, *self._proof, *agent_headers()]}, receive, send)

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Like `relay`, and an error becomes the response."""
        await answering_errors(self.relay, scope, receive, send)
