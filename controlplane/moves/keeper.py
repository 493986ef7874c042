"""Renews hosts' leases, and takes their sandboxes away from those whose leases have run out.

A lease is taken to have run out once this replica has seen the same renewal on record for longer than it lasts, and
has then failed to reach the host itself. The wait begins again after an outage of the replica, of the database or of
all hosts at once: when that ends, hosts come back one by one, and the last is no more lost than the first.
"""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

import structlog
from sqlalchemy import Connection

from controlplane.db import hosts, sandboxes
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.sandbox_row import SandboxRow
from controlplane.moves import leases
from controlplane.moves.arrivals import Arrivals
from controlplane.moves.checkpoints import Checkpoints
from controlplane.moves.jobs import Jobs
from controlplane.moves.leases import LeaseRow, Leases
from controlplane.moves.rewinds import restore_point, rewind
from controlplane.moves.room import Room
from controlplane.plane import Plane
from controlplane.scheduler.needs import Need
from controlplane.states import State
from ramet.errors import HostUnreachable

log = structlog.get_logger()

# As shares of a lease. Other replicas step in when a watcher has died, or is itself cut off from the host.
WATCHER_RENEWS_AFTER = 0.1
OTHERS_RENEW_AFTER = 0.4
# For clocks that run at different rates, and for a host that is slow to stop a VM.
MARGIN, MARGIN_S = 0.1, 2


def _is_worked_on(db: Connection, row: SandboxRow) -> bool:
    """That request is about to find the host silent. Overtaken, it would tell its client of a kill."""
    if row.state == State.RUNNING:
        return False
    return any(each.id == row.id and not each.is_abandoned for each in hosts.expected_on(db, row.host_id))


def _rewind_unless_renewed(db: Connection, row: SandboxRow, lease: LeaseRow) -> bool:
    """A renewal either comes before this and forbids it, or comes after and leaves the run out."""
    return leases.is_latest(db, lease) and not _is_worked_on(db, row) and rewind(db, row) is not None


@dataclass
class _Sighting:
    lease: LeaseRow
    first_at: float

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.first_at

    @property
    def duration_s(self) -> float:
        return self.lease.duration_ms / 1000

    @property
    def has_run_out(self) -> bool:
        return self.age_s > self.duration_s * (1 + MARGIN) + MARGIN_S


class Keeper:
    def __init__(self, plane: Plane, room: Room, arrivals: Arrivals) -> None:
        self._plane, self._room, self._arrivals = plane, room, arrivals
        self._leases, self._checkpoints = Leases(plane), Checkpoints(plane)
        self._jobs = Jobs(plane.background, "keeping a host's leases", "host")
        self._rescues = Jobs(plane.background, "restarting a lost host's sandboxes", "host")
        self._seen: dict[str, _Sighting] = {}
        self._tended_at: dict[str, float] = {}

    async def step(self) -> None:
        try:
            on_record = await self._plane.database.read(leases.every)
        except DatabaseUnavailable:
            self._seen = {}
            raise
        before, read_at = self._seen, time.monotonic()
        if not any(member.answers for member in self._plane.fleet.members.values()):
            before = {}
        self._seen, self._tended_at = {}, {name: at for name, at in self._tended_at.items() if name in before}
        for lease in on_record:
            seen = before.get(lease.host_id)
            seen = self._seen[lease.host_id] = seen if seen and seen.lease == lease else _Sighting(lease, read_at)
            if self._is_due(seen):
                self._tended_at[lease.host_id] = read_at
                self._jobs.start(lease.host_id, partial(self._tend, seen))

    def _is_due(self, seen: _Sighting) -> bool:
        if (tended_at := self._tended_at.get(seen.lease.host_id)) is None:
            return True  # What is new to this replica may be about to run out.
        if seen.lease.host_id not in self._plane.fleet.watched:
            return seen.age_s >= OTHERS_RENEW_AFTER * seen.duration_s
        # Not by the lease's age, as each start renews it too: this is also how the watcher learns of new runs.
        interval_s = min(WATCHER_RENEWS_AFTER * seen.duration_s, self._plane.settings.min_checkpoint_s)
        return time.monotonic() - tended_at >= interval_s

    async def _tend(self, seen: _Sighting) -> None:
        host_id, had_run_out = seen.lease.host_id, seen.has_run_out
        try:
            runs = await self._leases.renew(host_id)
        except HostUnreachable:
            if had_run_out and self._seen.get(host_id) is seen:
                self._rescues.start(host_id, partial(self._take_away, seen.lease))
        else:
            if host_id in self._plane.fleet.watched:
                self._checkpoints.keep(runs)

    async def _take_away(self, lease: LeaseRow) -> None:
        database = self._plane.database
        names = iter(await database.read(leases.holders, lease.host_id))

        async def work() -> None:
            for name in names:
                row = await database.read(sandboxes.get, name)
                if row and row.host_id == lease.host_id and await database.read(leases.is_latest, lease):
                    await self._restart(row, lease)

        workers = (work() for _ in range(self._plane.settings.concurrent_moves))
        for result in await asyncio.gather(*workers, return_exceptions=True):
            if result:
                raise result
        await database.run_unsynced(leases.forget_if_unused, lease.host_id)

    async def _restart(self, row: SandboxRow, lease: LeaseRow) -> None:
        plane = self._plane
        if (snapshot := await plane.database.read(restore_point, row)) is None:
            return
        async with self._room.claim(row, Need.of(row.resources, snapshot)) as has_room:
            # With nowhere to go it loses nothing by staying, as its host may yet come back.
            if has_room and await plane.database.run(_rewind_unless_renewed, row, lease):
                log.warning("took a sandbox from a lost host", sandbox=row.id, host=row.host_id)
                await self._arrivals.bring(row.id)
                await plane.collect(row.snapshot_id, row.next_snapshot_id)
