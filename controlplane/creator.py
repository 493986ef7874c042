"""Creates a sandbox from a template."""

import asyncio
from contextlib import suppress

from sqlalchemy import Connection

from controlplane import creation
from controlplane.creation import NewSandbox
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.snapshots import SnapshotRow
from controlplane.plane import Plane
from controlplane.scheduler.needs import Need
from controlplane.scheduler.search import Search
from controlplane.starting import Launch, Starter, scheduler_of
from controlplane.states import State
from ramet.errors import Busy, HostUnreachable, RametError
from ramet.ids import new_id
from ramet.telemetry.phases import lap

EARLIER_TIMEOUT_S = 45
EARLIER_POLL_S = 0.02
PUBLISH_WAIT_S = 1


class Creator:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._starter, self._run = plane, Starter(plane), plane.database.run_unsynced

    async def create(self, team_id: str, wanted: NewSandbox) -> SandboxRow:
        self._plane.check_accepting()
        launch, unanswered = Launch(wanted.timeout_s, wanted.envs, wanted.from_disk), None
        for _ in range(int(EARLIER_TIMEOUT_S / EARLIER_POLL_S)):
            sandbox_id = new_id()
            with self._plane.working_on(sandbox_id):
                row, search = await self.place(sandbox_id, team_id, wanted, unanswered)
                lap("place")
                if row and row.id == sandbox_id:
                    try:
                        return await self._starter.launch(row, launch, search)
                    except HostUnreachable:
                        if not (search and search.may_go_on):
                            raise
                        # That one has ended, and nobody learns its id or token. The next is another sandbox.
                        unanswered = search
                elif row and row.state != State.STARTING:
                    return row
                elif row:
                    await asyncio.sleep(EARLIER_POLL_S)
        raise Busy("An earlier create with this Idempotency-Key is still under way.")

    async def place(
        self, sandbox_id: str, team_id: str, wanted: NewSandbox, earlier: Search | None = None
    ) -> tuple[SandboxRow | None, Search | None]:
        """Records the sandbox as starting, on a host that has room for it.

        Gives another sandbox's row if the idempotency key is spent, and none if the template has just changed.
        """
        plane, search = self._plane, None
        if not plane.fleet.is_cluster:
            added = await self._run(creation.add_from_template, sandbox_id, team_id, wanted, plane.id)
        else:
            found = await plane.database.glance(creation.look_ahead, team_id, wanted)
            if isinstance(found, SandboxRow):
                return found, None
            snapshot = await self._published(found.template.snapshot)
            need = Need.of(found.size, snapshot, from_disk=wanted.from_disk)
            search = earlier if earlier and earlier.snapshot.id == snapshot.id else self._starter.search(snapshot, need)

            def add(db: Connection, host_id: str) -> creation.Added:
                return creation.add_from_template(db, sandbox_id, team_id, wanted, plane.id, (host_id, found))

            added = await search.book(sandbox_id, add)
        if added.uncounted:
            scheduler_of(plane).spawns.count(added.uncounted)
        return added.row, search

    async def _published(self, snapshot: SnapshotRow) -> SnapshotRow:
        """A template is mostly in the store already. Until that is known, a burst would all go to one host."""
        if not snapshot.durable and not self._starter.is_away(snapshot.host_id):
            with suppress(RametError, TimeoutError):
                async with asyncio.timeout(PUBLISH_WAIT_S):
                    return await scheduler_of(self._plane).publisher.publish(snapshot.host_id, snapshot.id)
        return snapshot
