"""How the gateway and the host agent carry a sandbox's traffic between them.

A tunnel is one request, `POST TUNNEL_PREFIX/<sandbox>/<port>`, streamed both ways. Its body is the bytes for the port.
Its response is frames, so that a failure on the way can be told from the agent's own going away.
"""

import struct
import zlib
from enum import IntEnum

from starlette.types import Scope

from ramet.blame import Blame
from ramet.errors import RametError
from ramet.wire import AGENT_PREFIX, SANDBOX_ID_HEADER

TUNNEL_PREFIX = f"{AGENT_PREFIX}/tunnels/"
PING_PATH = f"{AGENT_PREFIX}/ping"
PROTOCOL_PORT = 49983
RAW_PORT_PREFIX = "/ramet/v1/ports/"
"""A client's way to any TCP port, at the sandbox protocol's address. docs/gateway.md describes it."""
ABSENT_HEADER = "ramet-absent"
"""On the agent's answer for a sandbox that it does not run. It has then read nothing of the request's body."""
WORKERS_HEADER = "ramet-workers"
"""On each of an agent's answers: how many workers it has."""
TO_WORKER = b"\0"
"""A connection that begins with this and a worker's number, before any TLS, is that worker's. It serves any request."""
FRAME = struct.Struct(">BI")
_SANDBOX_ID = SANDBOX_ID_HEADER.encode()


class Carries(IntEnum):
    DATA = 0
    FAILURE = 1


def frame(kind: Carries, payload: bytes) -> bytes:
    return FRAME.pack(kind, len(payload)) + payload


def sandbox_of(scope: Scope) -> str | None:
    """The one that a request to an agent is traffic for, if it names it."""
    for name, value in scope["headers"]:
        if name == _SANDBOX_ID:
            return str(value.decode("latin-1"))
    path: str = scope["path"]
    return path.removeprefix(TUNNEL_PREFIX).partition("/")[0] if path.startswith(TUNNEL_PREFIX) else None


def worker_of(sandbox_id: str, workers: int) -> int:
    return zlib.crc32(sandbox_id.encode()) % workers


class PortNotOpen(RametError):
    status = 502
    code = "port_not_open"
    blame = Blame.WORKLOAD


class PortFailed(RametError):
    """The server in the sandbox hung up, or did not answer in HTTP."""

    status = 502
    code = "port_failed"
    blame = Blame.WORKLOAD


class PortTimedOut(RametError):
    """The guest neither made the connection nor refused it."""

    status = 504
    code = "port_timed_out"
    blame = Blame.UNKNOWN
