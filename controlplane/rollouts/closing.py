"""Closing runs: when told to, and when their leases run out.

The database says what is still to be done to a run's sandboxes, so any control plane can finish what another began.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from sqlalchemy import Connection, Row

from controlplane.db import runs, sandboxes
from controlplane.db.database import DatabaseUnavailable
from controlplane.db.sandbox_row import SandboxRow
from controlplane.lifecycle import Lifecycle
from controlplane.moves.jobs import Jobs
from controlplane.plane import Plane
from controlplane.states import ON_A_HOST, State
from ramet.errors import Conflict, NotFound, RametError
from ramet.rollout_wire import Closing

log = structlog.get_logger()

AT_ONCE = 32
POLLS_PER_STEP = 2
LONGEST_GAP_S = 10
"""A control plane that has not looked for longer was standing still, and so heard no renewal either."""


def _left(db: Connection, team_id: str, name: str) -> tuple[Row[Any] | None, list[SandboxRow]]:
    """The run if it is closing, and the sandboxes that it is not done with. With none of those, it is closed."""
    run = runs.find(db, team_id, name)
    if run is None or run.closing is None:
        return None, []
    rows = sandboxes.of_run(db, team_id, name, ON_A_HOST | {State.PAUSED})
    rows = [row for row in rows if run.closing == "kill" or row.state != State.PAUSED or row.in_transit]
    if not rows:
        runs.finish_closing(db, run)
    return run, rows


class Closer:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._lifecycle = plane, Lifecycle(plane)
        self._jobs = Jobs(plane.background, "closing a run", "run")
        self._interval_s = POLLS_PER_STEP * plane.settings.poll_interval_s
        self._listening_since = self._looked_at = time.monotonic()

    def install(self) -> None:
        self._plane.background.repeat("watching runs' leases", self._interval_s, self.step)

    async def step(self) -> None:
        """No lease counts as run out until this control plane has been there to hear it renewed, for all its length."""
        try:
            due = await self._plane.database.read(runs.due)
        except DatabaseUnavailable:
            self._listening_since = time.monotonic()
            return
        if time.monotonic() - self._looked_at > self._interval_s + LONGEST_GAP_S:
            self._listening_since = time.monotonic()
        self._looked_at = time.monotonic()
        for run in due if self._plane.leads else ():
            if run.closing is None:
                has_listened = self._looked_at - self._listening_since >= run.lease_s
                if not (has_listened and await self._plane.database.run(runs.expire, run)):
                    continue
                log.warning("a run's lease ran out", team=run.team_id, run=run.name, action=run.on_expiry)
            self._jobs.start(f"{run.team_id}/{run.name}", partial(self._go_on, run.team_id, run.name))

    async def close(self, team_id: str, name: str, action: Closing) -> None:
        """What cannot be done now, `step` goes on with."""
        await self._plane.database.run(runs.close, team_id, name, action)
        await self._go_on(team_id, name)

    async def _go_on(self, team_id: str, name: str) -> None:
        database, slots = self._plane.database, asyncio.Semaphore(AT_ONCE)

        async def deal_with(row: SandboxRow) -> None:
            async with slots:
                run = await database.read(runs.find, team_id, name)  # Its trainer may be back.
                if run and run.closing:
                    await self._deal_with(row, run)

        with suppress(DatabaseUnavailable):
            run, rows = await database.run(_left, team_id, name)
            if run and rows:
                for result in await asyncio.gather(*map(deal_with, rows), return_exceptions=True):
                    if result:
                        raise result
                await database.run(_left, team_id, name)

    async def _deal_with(self, row: SandboxRow, run: Row[Any]) -> None:
        try:
            if run.closing == "kill":
                why = "lease ran out" if run.state == runs.EXPIRED else "sandboxes were all killed"
                await self._lifecycle.kill(row.team_id, row.id, f"its run's {why}")
            elif row.origin in ("grader", "baseline"):  # Nobody will come back for these.
                await self._lifecycle.kill(row.team_id, row.id, "its run was closed")
            else:
                await self._lifecycle.pause(row.team_id, row.id, despite_quota=True)
        except (NotFound, Conflict):
            pass  # Somebody else was first, or it is still starting.
        except RametError as error:
            log.warning("cannot close a run yet", run=run.name, sandbox=row.id, cause=str(error))
