"""One request to a sandbox, and Connect RPC's JSON encoding of it."""

import asyncio
import base64
import binascii
import json
import math
import struct
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from starlette.requests import Request

from hostagent.envd.errors import DeadlineExceeded
from hostagent.guest.client import Guest
from hostagent.guest.streams import NO_SUCH_USER, GuestError, Stream
from hostagent.guest.target import Target
from ramet.errors import InvalidRequest, OverLimit
from ramet.settings.protocol import ProtocolSettings
from ramet.web import invalid

DEFAULT_KEEPALIVE_S = 90
E2B_USER = "user"
END_OF_STREAM = 0x02
_ENVELOPE = struct.Struct(">BI")

Json = dict[str, Any]


class Proto(BaseModel):
    """A protobuf message in its JSON form. Unknown fields are ignored, as protobuf's clients count on."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)


M = TypeVar("M", bound=Proto)


def envelope(message: Json, flags: int = 0) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return _ENVELOPE.pack(flags, len(body)) + body


def _parse(kind: type[M], body: bytes | bytearray) -> M:
    try:
        return kind.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _basic_name(request: Request) -> str:
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    try:
        credentials = base64.b64decode(encoded).decode() if scheme.lower() == "basic" else ""
    except (binascii.Error, ValueError):
        raise InvalidRequest("The Authorization header is not valid Basic authentication.") from None
    # The name may be user:group, and the password is empty.
    return credentials.rsplit(":", 1)[0]


class Call:
    def __init__(self, request: Request, sandbox: Target, limits: ProtocolSettings) -> None:
        self.request, self.sandbox, self.limits = request, sandbox, limits
        self.user = sandbox.workload.user

    @property
    def guest(self) -> Guest:
        return self.sandbox.guest

    @property
    def timeout_ms(self) -> int:
        return self.number("connect-timeout-ms", 0)

    def noted(self, kind: str, **detail: object) -> AbstractContextManager[Json]:
        """For the audit trail."""
        return self.sandbox.trail.action(kind, self.sandbox.workload.envs, user=self.user, **detail)

    async def choose_user(self, *, signed: bool) -> None:
        """It comes in the query, or as the name in Basic authentication, which no signature covers."""
        named = self.request.query_params.get("username") or ("" if signed else _basic_name(self.request))
        if named == E2B_USER != self.user:
            # Old SDKs name this account when they mean the default one, and an image need not have it.
            try:
                await self.guest.stat(named, "/")
            except GuestError as error:
                if error.number != NO_SUCH_USER:
                    raise
                return
        self.user = named or self.user

    def path(self, given: str) -> str:
        """The path as guestd takes it: absolute, or relative to the user's home."""
        if given == "~" or given.startswith("~/"):
            return given[1:].lstrip("/")
        return given or self.sandbox.workload.workdir

    def number(self, header: str, default: int) -> int:
        value = self.request.headers.get(header, str(default))
        if not (value.isascii() and value.isdigit() and len(value) <= 15):
            raise InvalidRequest(f"The header {header} must be a whole number.")
        return int(value)

    async def listen(self, stream: Stream, *, until_deadline: bool) -> AsyncIterator[tuple[int, bytes] | None]:
        """The stream's data, and None whenever a keepalive is due."""
        now = asyncio.get_running_loop().time
        keepalive_s = max(1, self.number("keepalive-ping-interval", DEFAULT_KEEPALIVE_S))
        timeout_s = self.timeout_ms / 1000 if until_deadline else 0
        deadline = now() + timeout_s if timeout_s else math.inf
        while now() < deadline:
            try:
                async with asyncio.timeout_at(min(deadline, now() + keepalive_s)):
                    data = await stream.read()
            except TimeoutError:
                yield None
                continue
            if data is None:
                return
            yield data
        raise DeadlineExceeded(f"The call has reached its timeout of {timeout_s:g} s")

    def _check_size(self, size: int) -> None:
        if size > self.limits.max_message_mb << 20:
            raise OverLimit(
                f"The message is over {self.limits.max_message_mb} MiB (RAMET_MAX_MESSAGE_MB). Send input in parts."
            )

    async def message(self, kind: type[M]) -> M:
        body = bytearray()
        async for chunk in self.request.stream():
            body += chunk
            self._check_size(len(body))
        return _parse(kind, body)

    async def messages(self, kind: type[M]) -> AsyncIterator[M]:
        buffer = bytearray()
        async for chunk in self.request.stream():
            buffer += chunk
            while len(buffer) >= _ENVELOPE.size:
                flags, size = _ENVELOPE.unpack_from(buffer)
                if flags:
                    raise InvalidRequest("The request has a compressed or malformed frame.")
                self._check_size(size)
                if len(buffer) < _ENVELOPE.size + size:
                    break
                yield _parse(kind, buffer[_ENVELOPE.size : _ENVELOPE.size + size])
                del buffer[: _ENVELOPE.size + size]
        if buffer:
            raise InvalidRequest("The request ends in the middle of a frame.")

    async def only_message(self, kind: type[M]) -> M:
        found: M | None = None
        async for message in self.messages(kind):
            if found is not None:
                raise InvalidRequest("The request holds more than one message.")
            found = message
        if found is None:
            raise InvalidRequest("The request holds no message.")
        return found
