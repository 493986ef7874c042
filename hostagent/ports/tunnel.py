"""Carries bytes between the gateway and a port of a guest. What they mean is the gateway's business."""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from hostagent.guest.streams import GuestError, Stream
from hostagent.guest.target import Target
from ramet.errors import RametError
from ramet.traffic_wire import TUNNEL_PREFIX, Carries, PortFailed, PortNotOpen, PortTimedOut, frame
from ramet.web import error_response, failure, invalid

# The guest answers at once, unless it stands still for a capture or the server's queue of connections is full.
DIAL_TIMEOUT_S = 60


class Dial(BaseModel):
    port: int = Field(ge=1, le=65535)
    loopback: bool
    half_close: bool
    """Tell the server when the input ends. HTTP servers would take that for a client that left."""


async def _connected(stream: Stream, port: int) -> None:
    try:
        async with asyncio.timeout(DIAL_TIMEOUT_S):
            await stream.info()
    except TimeoutError:
        raise PortTimedOut(f"The sandbox did not accept a connection to port {port} in {DIAL_TIMEOUT_S} s.") from None
    except GuestError as error:
        if error.number == errno.ECONNREFUSED:
            # The SDK looks for "port is not open".
            raise PortNotOpen(f"The sandbox is running but port is not open: nothing listens on {port}.") from None
        raise PortFailed(f"The sandbox could not connect to its {error}.") from None


async def _inward(stream: Stream, receive: Receive, half_close: bool) -> None:
    while (message := await receive())["type"] == "http.request":
        with suppress(RametError):  # The server may have answered before it hung up, and the reader learns the rest.
            await stream.write(message.get("body", b""))
        if half_close and not message.get("more_body"):
            stream.end_input()
    stream.cancel(RametError("The gateway hung up."))


async def _outward(stream: Stream, send: Send) -> bytes:
    """Returns the last of the response."""
    try:
        async for data in stream.chunks():
            await send({"type": "http.response.body", "body": frame(Carries.DATA, data), "more_body": True})
    except RametError as error:
        told = PortFailed(f"The connection broke at the sandbox's {error}.") if isinstance(error, GuestError) else error
        return frame(Carries.FAILURE, failure(told).model_dump_json().encode())
    return b""


async def _carry(sandbox: Target, dial: Dial, receive: Receive, send: Send) -> None:
    """Raises only before the response begins."""
    sandbox.check_running()
    with sandbox.guest.dial(dial.port, loopback=dial.loopback) as stream:
        await _connected(stream, dial.port)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        inward = asyncio.create_task(_inward(stream, receive, dial.half_close))
        try:
            last = await _outward(stream, send)
        finally:
            inward.cancel()
    await send({"type": "http.response.body", "body": last})


async def serve(find: Callable[[str], Awaitable[Target]], scope: Scope, receive: Receive, send: Send) -> None:
    sandbox_id, _, port = scope["path"].removeprefix(TUNNEL_PREFIX).partition("/")
    try:
        dial = Dial.model_validate({**QueryParams(scope["query_string"]), "port": port})
        await _carry(await find(sandbox_id), dial, receive, send)
    except ValidationError as error:
        await error_response(invalid(error.errors()))(scope, receive, send)
    except RametError as error:
        await error_response(error)(scope, receive, send)
