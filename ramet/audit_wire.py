"""The audit trail's messages: what a host tells the control plane, and what a client gets. See docs/audit.md."""

from datetime import datetime
from typing import Any

from ramet.wire import Message

API_PREFIX = "/ramet/v1"
"""Of the routes that a team's key opens and that E2B does not have."""
EVENTS_PATH = f"{API_PREFIX}/events"


class Happening(Message):
    """What a host has seen. It knows nothing of teams."""

    at: int
    sandbox_id: str
    kind: str
    duration_ms: float | None = None
    detail: dict[str, Any]


class JournalPage(Message):
    happenings: list[Happening]
    position: int
    """From where to read on."""
    has_more: bool


class Event(Message):
    id: int
    at: datetime
    kind: str
    team_id: str
    key_id: str | None
    """The key that asked for it. For what happens inside a sandbox, the one that made the sandbox."""
    run: str | None
    sandbox_id: str | None
    parent_id: str | None
    root_id: str | None
    host_id: str | None
    duration_ms: float | None
    detail: dict[str, Any]


class Events(Message):
    events: list[Event]
    cursor: int
    """Pass it back to go on in the same order."""
    has_more: bool
