"""Which sandbox and port a request is for."""

import re
from typing import NamedTuple

from starlette.datastructures import Headers

from ramet.errors import InvalidRequest
from ramet.traffic_wire import PROTOCOL_PORT
from ramet.wire import SANDBOX_ID_HEADER

PORT_HEADER = "e2b-sandbox-port"
_LABEL = re.compile(r"([0-9]+)-(.*)")
_ID = re.compile(r"[a-z0-9][a-z0-9-]{0,127}")
_PORT = re.compile(r"[0-9]{1,5}")


class Address(NamedTuple):
    sandbox_id: str
    port: int


def _checked(sandbox_id: str, port: str) -> Address:
    if not _ID.fullmatch(sandbox_id):
        raise InvalidRequest("Invalid sandbox ID: it must be lowercase letters and digits.")
    if not (_PORT.fullmatch(port) and 0 < int(port) < 1 << 16):
        raise InvalidRequest("Invalid sandbox port: ports run from 1 to 65535.")
    return Address(sandbox_id, int(port))


def addressed(headers: Headers, domain: str) -> Address | None:
    """A sandbox's host name wins over the headers, which may be meant for the server there. None is for the API."""
    label, _, parent = headers.get("host", "").lower().partition(":")[0].removesuffix(".").partition(".")
    if parent == domain.partition(":")[0] and (named := _LABEL.fullmatch(label)):
        return _checked(named[2], named[1])
    if (sandbox_id := headers.get(SANDBOX_ID_HEADER)) is not None:
        return _checked(sandbox_id, headers.get(PORT_HEADER, str(PROTOCOL_PORT)))
    return None
