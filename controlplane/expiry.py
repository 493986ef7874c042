"""What happens to sandboxes as time passes: the end or pause at a timeout, and the end of a pause's retention."""

import asyncio
from contextlib import suppress
from weakref import WeakValueDictionary

from controlplane.db import sandboxes
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.sandbox_row import SandboxRow
from controlplane.lifecycle import Lifecycle
from controlplane.plane import Plane
from ramet.blame import End
from ramet.errors import Conflict, HostUnreachable, NotFound
from ramet.tasks import log_failure

CONCURRENT_PAUSES = 4
RETRY_PAUSE_S = 10


class Expiry:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._lifecycle = plane, Lifecycle(plane)
        self._pausing: set[str] = set()
        self._slots = WeakValueDictionary[str, asyncio.Semaphore]()
        """For each host, so that a slow one holds up no other."""

    async def step(self) -> None:
        """Any replica ends a sandbox, which takes no host. Its host's watcher alone pauses one."""
        plane, fleet = self._plane, self._plane.fleet
        ended, to_pause = await plane.database.run(sandboxes.end_overdue)
        for row in to_pause:
            is_ours = row.host_id in fleet.watched and fleet.answers(row.host_id)
            if is_ours and row.id not in self._pausing and plane.accepting:
                self._pausing.add(row.id)
                plane.background.start("pausing a sandbox at its timeout", self._pause(row))
        for host_id in {row.host_id for row in ended}:
            stopping = self._stop([row for row in ended if row.host_id == host_id])
            if fleet.is_cluster:
                plane.background.start("stopping sandboxes at their timeout", stopping)
            else:
                await stopping

    async def _stop(self, rows: list[SandboxRow]) -> None:
        with suppress(HostUnreachable):  # Its watcher stops whatever runs against the database's word.
            for row in rows:
                end = End.TIMED_OUT if row.expires_at is None else End.EXPIRED
                await self._plane.fleet.host(row.host_id).stop(row.id, row.epoch, end)
        await self._plane.collect(*(name for row in rows for name in (row.snapshot_id, row.checkpoint_id)))

    async def _pause(self, row: SandboxRow) -> None:
        """A sandbox that cannot be paused runs on, since its owner asked for it to be kept."""
        try:
            with suppress(NotFound, Conflict, HostUnreachable, DatabaseUnavailable):
                async with self._slots.setdefault(row.host_id, asyncio.Semaphore(CONCURRENT_PAUSES)):
                    memory = row.options.pause_keeps_memory
                    await self._lifecycle.pause(row.team_id, row.id, memory=memory, only_if_overdue=True)
        except Exception as error:
            log_failure("pausing a sandbox at its timeout", error, sandbox=row.id)
            await asyncio.sleep(RETRY_PAUSE_S)
        finally:
            self._pausing.remove(row.id)
