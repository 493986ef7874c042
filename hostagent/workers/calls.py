"""What the agent and a worker ask of each other. A `key` names one run of a sandbox."""

import socket
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from prometheus_client.core import Metric

from hostagent.audit.trail import Entry
from hostagent.guest.frames import Frame, Kind
from hostagent.history import Line
from hostagent.snapshots.manifest import Workload
from ramet.config import Settings
from ramet.errors import RametError

DROPPED = "The link to the guest has been dropped."
AGENTS_STREAMS = 1 << 31
"""The ids of streams that the agent opens have this bit, and those that the worker opens do not."""


class Credentials(NamedTuple):
    """A cluster's host shows these, all as PEM."""

    authority: str
    certificate: str
    key: str


@dataclass(frozen=True)
class Offer:
    """All that a worker needs to serve a sandbox by itself."""

    sandbox_id: str
    access_token: str
    workload: Workload
    leased_pid: int | None
    """Its VM's process, if that is stopped whenever its lease runs out."""


class News(NamedTuple):
    key: int
    lines: list[Line]
    requests_open: int
    was_asked: bool


class WorkerSide(Protocol):
    async def start(self, settings: Settings) -> None: ...

    def serve(self, token: str | None, workers: int) -> None: ...

    def renew(self, credentials: Credentials) -> None:
        """With no token, it comes before the first connection."""

    def take(self, connection: socket.socket) -> None: ...

    def stop_serving(self) -> None:
        """Its links stay, for the captures that the agent is finishing."""

    async def catch_up(self) -> None:
        """Returns once all that was told before has been done, and all news has been sent."""

    async def metrics(self) -> list[Metric]: ...

    def attach(self, key: int) -> None: ...

    def offer(self, key: int, offer: Offer | None) -> None:
        """With None, later requests go to the agent."""

    def cancel_all(self, key: int, why: RametError) -> None: ...

    def close(self, key: int, why: RametError) -> None: ...

    # The rest are a Carrier's.

    async def connect(self, key: int, maybe_torn: bool) -> None: ...

    def disconnect(self, key: int) -> None: ...

    def send(self, key: int, kind: Kind, stream: int, payload: bytes) -> None: ...

    async def room(self, key: int) -> None: ...

    def hold(self, key: int, held: bool) -> None: ...


class AgentSide(Protocol):
    def take(self, connection: socket.socket) -> None:
        """One on which the worker passes on requests, with no TLS."""

    async def dial(self, key: int) -> socket.socket: ...

    def receive(self, key: int, frame: Frame) -> None: ...

    def broke(self, key: int, error: RametError) -> None: ...

    def note(self, news: list[News]) -> None: ...

    def record(self, entries: list[tuple[str, Entry]]) -> None:
        """For the audit trail, each with its sandbox's id. A run may have some after it has been closed."""

    def closed(self, key: int) -> None:
        """Nothing more will be said of it."""
