"""One request to a sandbox, and Connect RPC's JSON encoding of it."""

import base64
import binascii
import json
import struct
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from starlette.requests import Request

from hostagent.guest.client import Guest
from hostagent.sandbox import Sandbox
from ramet.errors import InvalidRequest
from ramet.web import invalid

MAX_MESSAGE_BYTES = 32 << 20
END_OF_STREAM = 0x02
_ENVELOPE = struct.Struct(">BI")

Json = dict[str, Any]


class Proto(BaseModel):
    """A protobuf message in its JSON form. Unknown fields are options that we would otherwise ignore."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="forbid")


M = TypeVar("M", bound=Proto)


def envelope(message: Json, flags: int = 0) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return _ENVELOPE.pack(flags, len(body)) + body


def _parse(kind: type[M], body: bytes | bytearray) -> M:
    try:
        return kind.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _too_large() -> InvalidRequest:
    return InvalidRequest(f"The message is over {MAX_MESSAGE_BYTES} bytes. Send large input in parts.")


class Call:
    def __init__(self, request: Request, sandbox: Sandbox) -> None:
        self.request, self.sandbox = request, sandbox

    @property
    def guest(self) -> Guest:
        return self.sandbox.guest

    @property
    def user(self) -> str:
        """It comes as the name in Basic authentication, or in the query. It is no credential."""
        scheme, _, encoded = self.request.headers.get("authorization", "").partition(" ")
        try:
            named = base64.b64decode(encoded).decode().partition(":")[0] if scheme.lower() == "basic" else ""
        except (binascii.Error, ValueError):
            raise InvalidRequest("The Authorization header is not valid Basic authentication.") from None
        return self.request.query_params.get("username") or named or self.sandbox.workload.user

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

    async def message(self, kind: type[M]) -> M:
        body = bytearray()
        async for chunk in self.request.stream():
            body += chunk
            if len(body) > MAX_MESSAGE_BYTES:
                raise _too_large()
        return _parse(kind, body)

    async def messages(self, kind: type[M]) -> AsyncIterator[M]:
        buffer = bytearray()
        async for chunk in self.request.stream():
            buffer += chunk
            while len(buffer) >= _ENVELOPE.size:
                flags, size = _ENVELOPE.unpack_from(buffer)
                if flags:
                    raise InvalidRequest("The request has a compressed or malformed frame.")
                if size > MAX_MESSAGE_BYTES:
                    raise _too_large()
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
