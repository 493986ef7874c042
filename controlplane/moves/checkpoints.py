"""Periodic checkpoints. One counts once it is in the blob store, and the one before it is then collected."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from controlplane import pausing
from controlplane.db import sandboxes, snapshots
from controlplane.db.database import SECOND, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.moves.jobs import Jobs
from controlplane.plane import Plane
from controlplane.states import State
from ramet.errors import HostUnreachable, RametError, SandboxGone, StaleEpoch
from ramet.ids import new_id
from ramet.tasks import log_failure
from ramet.wire import Capture

AT_ONCE_ON_A_HOST = 4
RETRY_S = 10
LONGEST_SLEEP_S = 60


@asynccontextmanager
async def stored_copy(plane: Plane, row: SandboxRow) -> AsyncIterator[str]:
    """A snapshot of a running sandbox, in the blob store. It goes with the block, unless something names it by then."""
    snapshot_id = new_id("snap-")
    try:
        with plane.working_on(snapshot_id):
            origin = pausing.origin(plane.id, plane.fleet, row)
            await plane.database.run(pausing.add_snapshot, row, snapshot_id, True, origin)
            request = Capture(epoch=row.epoch, snapshot_id=snapshot_id, purpose="snapshot")
            await plane.fleet.host(row.host_id).capture(row.id, request)
            yield snapshot_id
    finally:
        await plane.collect(snapshot_id)


def _record(db: Connection, row: SandboxRow, snapshot_id: str, taken_at: int) -> SandboxRow | None:
    """Returns the row as it was, unless the run has ended or another replica was first."""
    current = sandboxes.get(db, row.id)
    if current is None or current.checkpoint_id != row.checkpoint_id:
        return None
    snapshots.require(db, snapshot_id)
    snapshots.finish(db, snapshot_id, durable=True)
    # Its last pause is older, so nothing can go back to that any more.
    recorded = sandboxes.change(db, row, checkpoint_id=snapshot_id, checkpointed_at=taken_at, snapshot_id=None)
    return current if recorded else None


class Checkpoints:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._jobs = plane, Jobs(plane.background, "keeping checkpoints", "sandbox")
        self._slots = WeakValueDictionary[str, asyncio.Semaphore]()

    def keep(self, runs: dict[str, int]) -> None:
        """Take the checkpoints of these runs, for as long as they last and this replica watches their host."""
        for sandbox_id, epoch in runs.items():
            self._jobs.start(f"{sandbox_id}@{epoch}", partial(self._keep, sandbox_id, epoch))

    def _wait_s(self, row: SandboxRow) -> float:
        if row.checkpoint_id is None or row.checkpointed_at is None:
            return 0
        interval_s = max(row.options.checkpoint_s or 0, self._plane.settings.min_checkpoint_s)
        return min(interval_s, interval_s - (now() - row.checkpointed_at) / SECOND)

    async def _current(self, sandbox_id: str, epoch: int) -> SandboxRow | None:
        plane, row = self._plane, await self._plane.database.read(sandboxes.get, sandbox_id)
        is_mine = row and plane.accepting and row.host_id in plane.fleet.watched
        return row if row and is_mine and (row.state, row.epoch) == (State.RUNNING, epoch) else None

    async def _keep(self, sandbox_id: str, epoch: int) -> None:
        while row := await self._current(sandbox_id, epoch):
            if (wait_s := self._wait_s(row)) > 0:
                await asyncio.sleep(min(wait_s, LONGEST_SLEEP_S))
                continue
            try:
                async with self._slots.setdefault(row.host_id, asyncio.Semaphore(AT_ONCE_ON_A_HOST)):
                    await self.take(row)
            except (SandboxGone, StaleEpoch, HostUnreachable):
                return
            except RametError as error:  # The last one stands.
                log_failure("taking a checkpoint", error, sandbox=row.id)
                await asyncio.sleep(RETRY_S)

    async def take(self, row: SandboxRow) -> None:
        taken_at = now()
        async with stored_copy(self._plane, row) as snapshot_id:
            before = await self._plane.database.run(_record, row, snapshot_id, taken_at)
        if before:
            await self._plane.collect(before.checkpoint_id, before.snapshot_id)
