"""Pauses the idlest sandboxes of a host that is short of memory, if traffic would resume them."""

import asyncio
from contextlib import suppress
from functools import partial

import structlog
from sqlalchemy import Connection

from controlplane.db import sandboxes
from controlplane.db.sandbox_row import SandboxRow
from controlplane.hosts import Host
from controlplane.lifecycle import Lifecycle
from controlplane.moves.jobs import Jobs
from controlplane.options import Options
from controlplane.plane import Plane
from controlplane.states import State
from ramet.blame import End
from ramet.errors import Conflict, NotFound
from ramet.wire import Report, Shortage

log = structlog.get_logger()

AT_ONCE = 4
"""A pause takes memory before it gives any back."""
REST_AFTER_FAILURE_S = 10


def _allows_it(options: Options) -> bool:
    """With a retention, a pause before its time would have it deleted before its time."""
    comes_back = options.resume_on_traffic and options.pause_on_timeout and options.pause_keeps_memory
    return comes_back and options.retention_s is None


def _choose(db: Connection, host_id: str, shortage: Shortage) -> list[SandboxRow]:
    chosen, wanted_mb = list[SandboxRow](), shortage.short_mb
    for idler in shortage.idlers:
        if wanted_mb <= 0 or len(chosen) == AT_ONCE:
            break
        row = sandboxes.get(db, idler.id)
        if row and (row.host_id, row.state) == (host_id, State.RUNNING) and _allows_it(row.options):
            chosen.append(row)
            wanted_mb -= idler.private_mb
    return chosen


class Relief:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._lifecycle = plane, Lifecycle(plane)
        self._jobs = Jobs(plane.background, "pausing idle sandboxes for memory", "host")

    async def note(self, host: Host, report: Report) -> None:
        if report.shortage and report.shortage.idlers and self._plane.accepting:
            self._jobs.start(host.id, partial(self._relieve, host.id, report.shortage))

    async def _relieve(self, host_id: str, shortage: Shortage) -> None:
        rows = await self._plane.database.read(_choose, host_id, shortage)
        outcomes = await asyncio.gather(*map(self._set_aside, rows), return_exceptions=True)
        if failure := next(filter(None, outcomes), None):
            await asyncio.sleep(REST_AFTER_FAILURE_S)  # Such as a full disk, which the next report would not change.
            raise failure

    async def _set_aside(self, row: SandboxRow) -> None:
        with suppress(NotFound, Conflict):  # It has ended, or been put to work, since the report.
            await self._lifecycle.pause(row.team_id, row.id, end=End.SET_ASIDE, only_if_idle=True)
            log.info("paused an idle sandbox, as its host is short of memory", sandbox=row.id, host=row.host_id)
