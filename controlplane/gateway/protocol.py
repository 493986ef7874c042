"""Passes E2B's sandbox protocol to a host agent. The database is read only to learn which, or if it refuses."""

import asyncio
from collections import deque
from functools import partial

from starlette.datastructures import QueryParams
from starlette.types import Message, Receive, Scope, Send

from controlplane.db.sandbox_row import SandboxRow
from controlplane.fleet.members import Fleet
from controlplane.gateway.access import check_protocol
from controlplane.gateway.address import PORT_HEADER
from controlplane.gateway.endings import StreamEnding
from controlplane.gateway.presence import TRIES, Presence
from controlplane.hosts import Host, error_in
from ramet.errors import HostUnreachable, RametError
from ramet.remote_agent import UNASKED_BYTES, NotSent
from ramet.signatures import expired
from ramet.traffic_wire import ABSENT_HEADER
from ramet.web import error_response
from ramet.wire import SANDBOX_ID_HEADER

_ABSENT = (ABSENT_HEADER.encode(), b"true")
_ROUTING = (SANDBOX_ID_HEADER.encode(), PORT_HEADER.encode())


class _Body:
    """Keeps as much of a request's body as can leave before the agent has accepted the request."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._kept: list[Message] | None = []
        self._size, self._more = 0, True

    @property
    def is_repeatable(self) -> bool:
        return self._kept is not None

    def forget(self) -> None:
        self._kept = None

    def from_the_start(self) -> Receive:
        again = deque(self._kept or ())

        async def receive() -> Message:
            if again:
                return again.popleft()
            if self._more and self._size > UNASKED_BYTES:
                self.forget()
            message = await self._receive()
            if self._kept is not None:
                self._kept.append(message)
                self._size, self._more = self._size + len(message.get("body", b"")), message.get("more_body", False)
            return message

        return receive


def _reason(refusal: list[Message]) -> RametError:
    return error_in(502, b"".join(message.get("body", b"") for message in refusal))


def _may_wake(scope: Scope, row: SandboxRow) -> bool:
    if scope["path"].lstrip("/") == "health":
        return False
    check_protocol(scope, row)
    return True


class Protocol:
    def __init__(self, fleet: Fleet, presence: Presence) -> None:
        self._fleet, self._presence = fleet, presence

    async def serve(self, sandbox_id: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises only before the response begins. With no `sandbox_id` it is a signed URL, which names no sandbox."""
        ending = StreamEnding(send, follows_frames=self._fleet.is_cluster)
        try:
            await self._serve(sandbox_id, scope, _Body(receive), ending.send)
        except HostUnreachable as error:
            # Never a 502, from which the SDK would conclude that the sandbox is gone.
            await (ending.abort(error) if ending.has_begun else error_response(error)(scope, receive, send))

    async def _serve(self, sandbox_id: str | None, scope: Scope, body: _Body, send: Send) -> None:
        presence, may_wake, refusal = self._presence, partial(_may_wake, scope), list[Message]()
        if sandbox_id is None:
            sandbox_id = await presence.running_signer(scope["method"], QueryParams(scope["query_string"]))
        for tries_left in reversed(range(TRIES)):
            host = await presence.host_of(sandbox_id, may_wake) if sandbox_id else self._fleet.any_host()
            try:
                if not (refusal := await self._try(host, sandbox_id, scope, body, send)):
                    return
            except NotSent:
                if tries_left and sandbox_id and await presence.has_left(sandbox_id, host):
                    continue
                raise
            if sandbox_id is None:
                query = QueryParams(scope["query_string"])
                if "signature" in query and not expired(query):
                    sandbox_id = await presence.signer(scope["method"], query)
                if sandbox_id is None:
                    break
            if refusal[0]["status"] == 502:
                await presence.recall(sandbox_id, host, _reason(refusal), may_wake)
        if refusal[0]["status"] == 502:
            raise _reason(refusal)
        for message in refusal:
            await send(message)

    async def _try(self, host: Host, sandbox_id: str | None, scope: Scope, body: _Body, send: Send) -> list[Message]:
        """Returns the agent's answer if it says that it runs no such sandbox. The client has then heard nothing."""
        headers = [pair for pair in scope["headers"] if pair[0] not in _ROUTING and not pair[0].startswith(b"ramet-")]
        if sandbox_id is not None:
            headers.append((SANDBOX_ID_HEADER.encode(), sandbox_id.encode()))
        held: list[Message] = []
        receive = body.from_the_start()

        async def receive_unless_absent() -> Message:
            if held:  # What is read now could not be kept for the next try. The end of the refusal cancels this.
                await asyncio.Event().wait()
            return await receive()

        async def send_unless_absent(message: Message) -> None:
            if message["type"] == "http.response.start" and body.is_repeatable:
                status = message["status"]
                if (status == 502 and _ABSENT in message["headers"]) or (status == 401 and sandbox_id is None):
                    return held.append(message)
                body.forget()
            return held.append(message) if held else await send(message)

        await host.relay({**scope, "headers": headers}, receive_unless_absent, send_unless_absent)
        return held
