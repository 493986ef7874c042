"""Resumes the sandboxes that are in transit, whoever put them there."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

import structlog
from sqlalchemy import Connection, select

from controlplane import pausing
from controlplane.db import sandboxes, schema, snapshots
from controlplane.db.database import DatabaseUnavailable, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.lifecycle import Lifecycle
from controlplane.moves.jobs import Jobs
from controlplane.moves.rewinds import rewind
from controlplane.plane import Plane
from controlplane.scheduler.errors import SnapshotAway
from controlplane.states import State
from ramet.blame import IN_TRANSIT, End
from ramet.errors import NotFound, RametError

log = structlog.get_logger()

AT_ONCE = 64
FIRST_RETRY_S, LAST_RETRY_S = 1, 8
_WAITING = select(*schema.sandboxes.c["id", "host_id"]).where(
    schema.sandboxes.c.end_code.in_([end.value for end in IN_TRANSIT]), schema.sandboxes.c.state == State.PAUSED
)


@dataclass
class _Delay:
    cause: str = ""
    wait_s: float = FIRST_RETRY_S
    until: float = 0
    missing_since: float | None = None
    """Since when its pause has been known to be only on a host that does not answer."""


def _time_out(db: Connection, sandbox_id: str) -> bool:
    """Its timeout runs on while it is in transit. Says whether that has been reached."""
    row = sandboxes.get(db, sandbox_id)
    if row is None or row.state != State.PAUSED or not row.in_transit or row.ends_at > now():
        return False
    if row.options.pause_on_timeout:
        pausing.stay_paused(db, row)
    else:
        sandboxes.end(db, row, "it reached its timeout", End.TIMED_OUT)
    return True


def _give_up_pause(db: Connection, row: SandboxRow, *, is_removed: bool) -> bool:
    """Its host went before the upload. With no checkpoint it waits for as long as that host may yet come back."""
    reason = "its host went down while it was being moved, and was removed"
    return bool(rewind(db, row) or (is_removed and sandboxes.end(db, row, reason, End.HOST_LOST)))


class Arrivals:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._lifecycle = plane, Lifecycle(plane)
        self._jobs = Jobs(plane.background, "resuming a sandbox in transit", "sandbox")
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._delays: dict[str, _Delay] = {}

    async def step(self) -> None:
        plane, fleet = self._plane, self._plane.fleet
        waiting = await plane.database.read(lambda db: {row.id: row.host_id for row in db.execute(_WAITING)})
        self._delays = {name: delay for name, delay in self._delays.items() if name in waiting or name in self._jobs}
        for sandbox_id, host_id in waiting.items():
            is_mine = host_id in fleet.watched or (plane.leads and not fleet.answers(host_id))
            is_mine = is_mine and f"rollback of {sandbox_id}" not in plane.busy
            delay = self._delays.get(sandbox_id)
            if is_mine and plane.accepting and (delay is None or delay.until <= time.monotonic()):
                self._jobs.start(sandbox_id, partial(self._try, sandbox_id))

    async def bring(self, sandbox_id: str) -> str | None:
        """Try now. Says why it could not go on on another host, if it could not. `step` then keeps trying."""
        await asyncio.shield(self._jobs.start(sandbox_id, partial(self._try, sandbox_id)))
        return self._delays[sandbox_id].cause if sandbox_id in self._delays else None

    async def _try(self, sandbox_id: str) -> None:
        async with self._slots:
            row = await self._plane.database.read(sandboxes.get, sandbox_id)
            if row is None or row.state != State.PAUSED or not row.in_transit:
                return
            if row.ends_at <= now() and await self._plane.database.run(_time_out, row.id):
                await self._plane.collect(row.snapshot_id, row.checkpoint_id)
                return
            try:
                await self._lifecycle.arrive(row)
            except (NotFound, DatabaseUnavailable):
                return  # It was killed on its way, or the next try will tell.
            except RametError as error:
                await self._fall_back(row, self._note_delay(row, error), error)
            else:
                self._delays.pop(row.id, None)

    def _note_delay(self, row: SandboxRow, error: RametError) -> _Delay:
        delay = self._delays.setdefault(row.id, _Delay())
        if delay.cause != str(error):
            log.warning("a sandbox in transit cannot go on elsewhere yet", sandbox=row.id, cause=str(error))
        delay.cause, delay.until = str(error), time.monotonic() + delay.wait_s
        delay.wait_s = min(2 * delay.wait_s, LAST_RETRY_S)
        return delay

    async def _fall_back(self, seen: SandboxRow, delay: _Delay, error: RametError) -> None:
        plane = self._plane
        row = await plane.database.read(sandboxes.get, seen.id)
        if row is None or (row.state, row.end, row.snapshot_id) != (State.PAUSED, End.MOVING, seen.snapshot_id):
            return
        pause = await plane.database.read(snapshots.require, row.snapshot_id)
        source = plane.fleet.members.get(pause.host_id)
        if source and source.answers:
            delay.missing_since = None
            if not source.leaving:  # Better to run there than nowhere. The drain will try again.
                await self._lifecycle.arrive(row, on=source.id)
        elif isinstance(error, SnapshotAway):  # Another host has looked in the store. The database may not know.
            if delay.missing_since is None:
                delay.missing_since = time.monotonic()
            has_waited = time.monotonic() - delay.missing_since > plane.settings.lease_s
            if has_waited and await plane.database.run(_give_up_pause, row, is_removed=source is None):
                await plane.collect(row.snapshot_id)
