"""What the agent and its network helper say to each other: one JSON object in each packet of a socket pair."""

from typing import Literal

from pydantic import BaseModel

from ramet.network_policy import NetworkPolicy

MAX_BYTES = 128 * 1024

HELLO = 0
"""The serial number of the helper's first reply, which nobody asks for and which says whether it can work."""

NOTICE = -1
"""The serial number of later replies that nobody asks for."""

Action = Literal["add", "add_in_background", "adopt", "enforce", "unplug", "guard", "reclaim", "retire"]


class Request(BaseModel):
    """Requests about one slot are carried out in the order in which they were sent."""

    serial: int
    action: Action
    index: int | None = None
    policy: NetworkPolicy = NetworkPolicy()
    namespace: str = ""
    """Where the slot to adopt is held open."""


class Denial(BaseModel):
    """A slot's attempts to reach one place, within a moment."""

    index: int
    at: int
    protocol: str
    destination: str
    count: int = 1


class Reply(BaseModel):
    """The packet that answers an "add" also carries the descriptor that holds the slot."""

    serial: int
    error_code: str | None = None
    error_message: str = ""
    hub_namespace: str = ""
    """In the first reply."""
    denials: list[Denial] = []
