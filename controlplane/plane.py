"""What the control plane's rules share: the database, the hosts, and the record of work under way."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from controlplane.collection import Collector
from controlplane.db import catalogue, sandboxes
from controlplane.db.database import Database
from controlplane.db.sandbox_row import SandboxRow
from controlplane.fleet.members import Fleet, HostState
from controlplane.moves.rewinds import rewind
from controlplane.names import Reference
from controlplane.scheduler.errors import NoUsableHost
from controlplane.states import State
from ramet.blame import Blame, End
from ramet.config import Settings
from ramet.errors import Busy, HostUnreachable
from ramet.ids import new_id
from ramet.tasks import Background

COLLECT_WAIT_S = 1


def _end_lost(db: Connection, row: SandboxRow, reason: str, end: End) -> SandboxRow | None:
    """Unless it asked for checkpoints, its last pause becomes a named snapshot: it would not expect old state."""
    current = sandboxes.get(db, row.id)
    if current and (current.state, current.epoch) == (row.state, row.epoch):
        row = current  # It may have a later checkpoint.
    if end.blame == Blame.PLATFORM and (rewound := rewind(db, row)):
        return rewound
    last_pause = (row.checkpoint_id or row.snapshot_id) if row.state != State.STARTING else None
    name, kind = f"last-pause-{row.id}", "checkpoint" if row.checkpoint_id else "pause"
    reason += f". Its last {kind} is kept as the snapshot {name}" if last_pause else ""
    ended = sandboxes.end(db, row, reason, End.NOT_STARTED if row.state == State.STARTING else end)
    if ended and last_pause:
        catalogue.tag(db, row.team_id, Reference(None, name, None), last_pause, row.id)
    return ended


class Plane:
    def __init__(self, database: Database, fleet: Fleet, settings: Settings) -> None:
        self.database, self.fleet, self.settings = database, fleet, settings
        self.id = new_id("plane-")
        self.background = Background()
        """Its tasks end before the database closes."""
        self.busy = Counter[str]()
        """Sandboxes and snapshots that a request is working on, which clean-up must leave alone."""
        self.collector = Collector(database, fleet, self.id, self.busy)
        self.accepting = True
        self.awaits_first_contact = False
        """True while no host agent has ever named the base template, without which nothing can start."""

    @property
    def leads(self) -> bool:
        """True on one replica, and at times on none or two. For chores that it would be a waste for all to do."""
        return self.id == min(self.fleet.replicas, default=self.id)

    @contextmanager
    def working_on(self, *ids: str) -> Iterator[None]:
        self.busy.update(ids)
        try:
            yield
        finally:
            for name in ids:
                self.busy[name] -= 1
                if not self.busy[name]:
                    del self.busy[name]

    def check_accepting(self) -> None:
        if not self.accepting:
            raise Busy("Ramet is shutting down.")
        if not self.fleet.is_cluster and any(each.state != HostState.READY for each in self.fleet.members.values()):
            raise NoUsableHost("The one host is cordoned. `ramet host uncordon local` lets it start sandboxes again.")
        if self.awaits_first_contact:
            if self.fleet.is_cluster:
                raise HostUnreachable("No host has brought the base template yet. `ramet host list` shows the hosts.")
            raise HostUnreachable("The host agent has not answered yet. The control plane's log says why.")

    async def drain(self) -> None:
        """Start no more sandboxes, and wait for the work that is under way."""
        self.accepting = False
        while self.busy:
            await asyncio.sleep(0.02)

    async def end_lost(self, row: SandboxRow, reason: str, end: End) -> None:
        """Record the end of a sandbox that nobody asked to end."""
        await self.database.run(_end_lost, row, reason, end)
        await self.collect(row.snapshot_id, row.next_snapshot_id)

    async def collect(self, *snapshot_ids: str | None) -> None:
        """Delete those of these snapshots that are unused. What fails here is left to the collector's sweep."""
        if not (candidates := [name for name in snapshot_ids if name]):
            return
        if self.fleet.is_cluster:  # Their host need not be one that the caller has anything to do with.
            deleting = self.background.start("deleting snapshots", self.collector.collect(candidates))
            await asyncio.wait([deleting], timeout=COLLECT_WAIT_S)
        else:
            await self.collector.collect(candidates)
