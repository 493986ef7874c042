"""Empties the hosts that are being drained or are about to vanish."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from controlplane.db import sandboxes
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.sandbox_row import SandboxRow
from controlplane.fleet.members import HostState, Member
from controlplane.lifecycle import Lifecycle
from controlplane.moves import status
from controlplane.moves.arrivals import Arrivals
from controlplane.moves.checkpoints import stored_copy
from controlplane.moves.jobs import Jobs
from controlplane.moves.room import Room
from controlplane.plane import Plane
from controlplane.scheduler.needs import Need
from controlplane.starting import scheduler_of
from controlplane.states import State
from ramet.blame import End
from ramet.errors import Conflict, NotFound, RametError

log = structlog.get_logger()

CONCURRENT_UPLOADS = 8
RETRY_S = 15
POLL_S = 0.25


class _NoRoom(RametError):
    """Nothing was done to the sandbox, so trying again costs it nothing."""


class Drains:
    def __init__(self, plane: Plane, room: Room, arrivals: Arrivals) -> None:
        self._plane, self._room, self._arrivals, self._lifecycle = plane, room, arrivals, Lifecycle(plane)
        self._jobs = Jobs(plane.background, "draining a host", "host")

    def step(self) -> None:
        for host_id in self._plane.fleet.watched:
            if self._draining(host_id):
                self._jobs.start(host_id, partial(self._round, host_id))

    def _draining(self, host_id: str) -> Member | None:
        plane, member = self._plane, self._plane.fleet.members.get(host_id)
        is_mine = plane.accepting and host_id in plane.fleet.watched
        return member if is_mine and member and (member.leaving or member.state == HostState.DRAINING) else None

    async def _round(self, host_id: str) -> None:
        """One try at all that is left."""
        database, errors = self._plane.database, list[RametError]()
        if not self._plane.fleet.answers(host_id):
            await database.run_unsynced(status.set_obstacle, host_id, "It does not answer.")
            return

        async def attempt(slots: asyncio.Semaphore, work: Callable[[], Awaitable[None]]) -> None:
            try:
                async with slots:
                    await work()
            except RametError as error:
                errors.append(error)
                if len(errors) == 1:
                    await database.run_unsynced(status.set_obstacle, host_id, str(error))

        movers = asyncio.Semaphore(self._plane.settings.concurrent_moves)
        uploaders = asyncio.Semaphore(CONCURRENT_UPLOADS)
        work = [(movers, partial(self._move, host_id, name)) for name in await database.read(status.running, host_id)]
        for name in await database.read(status.unpublished, host_id):
            work.append((uploaders, partial(self._publish, host_id, name)))
        for result in await asyncio.gather(*(attempt(*each) for each in work), return_exceptions=True):
            if result:
                raise result
        if not errors:
            await database.run_unsynced(status.set_obstacle, host_id, None)
            await self._release(host_id)
        elif not all(isinstance(error, _NoRoom | DatabaseUnavailable) for error in errors):
            log.warning("a drain is held up", host=host_id, cause=str(errors[0]))
            await self._rest(host_id)

    async def _rest(self, host_id: str) -> None:
        """Each try disturbs the sandboxes. A host that is about to vanish has no time for that worry."""
        for _ in range(round(RETRY_S / POLL_S)):
            await asyncio.sleep(POLL_S)
            if (member := self._draining(host_id)) is None or member.leaving:
                return

    async def _release(self, host_id: str) -> None:
        """An agent that was told to stop waits for this."""
        if (member := self._draining(host_id)) and member.leaving:
            with suppress(NotFound, Conflict):
                if not (await self._plane.database.read(status.of, host_id)).left:
                    await self._plane.fleet.host(host_id).call("POST", "/drained")

    async def _publish(self, host_id: str, snapshot_id: str) -> None:
        try:
            await scheduler_of(self._plane).publisher.publish(host_id, snapshot_id)
        except NotFound:  # It has been deleted, or was never made.
            await self._plane.collect(snapshot_id)
            if snapshot_id in await self._plane.database.read(status.unpublished, host_id):
                raise RametError(f"Snapshot {snapshot_id} is on record, but the host does not have it.") from None
        except RametError as error:
            raise RametError(f"Snapshot {snapshot_id} cannot be uploaded: {error}") from None

    async def _move(self, host_id: str, sandbox_id: str) -> None:
        row, member = await self._plane.database.read(sandboxes.get, sandbox_id), self._draining(host_id)
        if not (member and row and (row.state, row.host_id) == (State.RUNNING, host_id)):
            return
        try:
            if member.leaving:
                # Paused and durable beats lost. The host uploads it, and it is resumed when there is room.
                await self._lifecycle.pause(row.team_id, row.id, end=End.MOVING)
            else:
                await self._move_with_care(row, member)
        except (NotFound, Conflict):
            pass  # Its owner was first.
        except (_NoRoom, DatabaseUnavailable):
            raise
        except RametError as error:
            raise RametError(f"Sandbox {row.id} cannot be moved: {error}") from None

    async def _move_with_care(self, row: SandboxRow, source: Member) -> None:
        need = Need(row.cpu_count, row.memory_mb)
        if facts := source.facts:
            need = replace(need, host_class=facts.host_class, disk_format=facts.disk_format)
        async with self._room.claim(row, need) as has_room:
            if not has_room:
                raise _NoRoom(
                    f"No other host of its class has room for sandbox {row.id} ({row.memory_mb} MiB). "
                    "Add or uncordon one, or pause or kill the sandbox."
                )
            # Most of it is uploaded while it still runs, which also shows that the store works.
            async with stored_copy(self._plane, row):
                current = await self._plane.database.read(sandboxes.get, row.id)
                if not (current and current.epoch == row.epoch and self._draining(source.id)):
                    return
                await self._lifecycle.pause(row.team_id, row.id, end=End.MOVING)
                if cause := await self._arrivals.bring(row.id):
                    raise RametError(cause)
        log.info("moved a sandbox off a host", sandbox=row.id, host=source.id)
