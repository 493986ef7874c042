"""The request that the running code works for."""

from contextvars import ContextVar
from dataclasses import dataclass

from ramet.errors import RametError

CLIENT_HEADER = b"x-request-id"
AGENT_HEADER = b"ramet-request-id"


@dataclass(slots=True)
class Served:
    id: str | None
    """None once the request is over. Tasks and callbacks share this object, so those that outlive it lose the id."""
    error: RametError | None = None
    key_id: str | None = None


current = ContextVar[Served | None]("request", default=None)


def request_id() -> str | None:
    served = current.get()
    return served.id if served else None


def note_key(key_id: str | None) -> None:
    if served := current.get():
        served.key_id = key_id


def caller_key() -> str | None:
    """The id of the API key that asked for what is being done. None if Ramet does it unasked."""
    served = current.get()
    return served.key_id if served else None


def agent_headers() -> list[tuple[bytes, bytes]]:
    """What a call to a host agent carries, so that its log names the same request."""
    name = request_id()
    return [(AGENT_HEADER, name.encode())] if name else []


def note_error(error: RametError) -> None:
    """The request is being answered with this. Its status would not tell the code, nor even that a stream failed."""
    if served := current.get():
        served.error = error
