"""The heads of what passes between a client and a server in a sandbox, as each of them gets to see them."""

import re
from collections.abc import Iterable

import h11
from starlette.types import Scope

from controlplane.db.sandbox_row import SandboxRow
from controlplane.gateway.access import ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER
from controlplane.gateway.address import PORT_HEADER
from ramet.errors import InvalidRequest
from ramet.traffic_wire import PortFailed
from ramet.wire import SANDBOX_ID_HEADER

Pairs = list[tuple[bytes, bytes]]

_FRAMING = frozenset({b"content-length", b"transfer-encoding"})
_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"trailer", b"upgrade"}
)
_REPLACED = frozenset({b"host", b"expect", b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto"})
_OURS = frozenset(name.encode() for name in (SANDBOX_ID_HEADER, PORT_HEADER, TRAFFIC_TOKEN_HEADER))
_UPGRADE = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
_CONTROL = re.compile(b"[\x00-\x08\x0a-\x1f\x7f]")


def _end_to_end(headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> Pairs:
    pairs = list(headers)
    named = {word.strip() for name, value in pairs if name == b"connection" for word in value.lower().split(b",")}
    unwanted = dropped | _HOP | (named - _FRAMING)
    return [pair for pair in pairs if pair[0] not in unwanted]


def request_for(scope: Scope, row: SandboxRow, port: int, public_host: str, *, upgrade: bool) -> h11.Request:
    # The code interpreter's client sends the access token along. An application's own header of that name stays.
    secret = (ACCESS_TOKEN_HEADER.encode(), row.access_token.encode())
    kept = _end_to_end(scope["headers"], _REPLACED | _OURS)
    host = row.options.mask_host.replace("${PORT}", str(port)) if row.options.mask_host else public_host
    headers = [
        (b"host", host.encode()),
        *(pair for pair in kept if pair != secret and not pair[0].startswith(b"ramet-")),
        (b"x-forwarded-host", public_host.encode()),
        (b"x-forwarded-proto", scope["scheme"].encode()),
        *([(b"x-forwarded-for", scope["client"][0].encode())] if scope.get("client") else []),
        # A connection that was kept would block a server that takes one at a time.
        *(_UPGRADE if upgrade else [(b"connection", b"close")]),
    ]
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    try:
        # ASGI has lowered the names, and some servers expect them as browsers write them.
        spelt = [(name.title().replace(b"Websocket", b"WebSocket"), value) for name, value in headers]
        return h11.Request(method=scope["method"], target=target, headers=spelt)
    except h11.LocalProtocolError:
        raise InvalidRequest("The request's path or headers are not valid HTTP/1.1.") from None


def response_headers(response: h11.Response | h11.InformationalResponse) -> Pairs:
    status = response.status_code
    if status > 599 or any(_CONTROL.search(value) for _, value in response.headers):
        raise PortFailed("The server in the sandbox answered with a status or a header that HTTP does not allow.")
    # Our own server frames the body anew, and dates the response.
    unframed = status in (101, 204, 304) or any(name == b"transfer-encoding" for name, _ in response.headers)
    kept = _end_to_end(response.headers, frozenset({b"date"}) | (_FRAMING if unframed else frozenset()))
    return kept + _UPGRADE if status == 101 else kept
