"""Gives queued builds to hosts, and sees that each job which a host may hold is followed by one control plane.

The rows are the whole truth, so a round takes up whatever an earlier run or a dead replica left.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from sqlalchemy import Connection

from controlplane.db import builds, catalogue, snapshots
from controlplane.db.builds import BuildRow, BuildState
from controlplane.db.database import DatabaseUnavailable
from controlplane.plane import Plane
from controlplane.templates.jobs import Jobs
from controlplane.templates.pace import Pace
from controlplane.templates.placement import Placement
from ramet.errors import HostUnreachable, RametError
from ramet.ids import new_id
from ramet.tasks import log_failure
from ramet.wire import Resources


def begin_next(
    db: Connection, worker_id: str, placement: Placement, closed_lanes: Collection[str], max_imports: int
) -> BuildRow | None:
    """The build has ended instead, if no host can ever run it."""
    row = builds.next_in_turn(db, closed_lanes, max_imports)
    if row is None:
        return None
    try:
        host_id = placement.host_for(row, snapshots.get(db, row.from_snapshot_id), builds.jobs_by_host(db))
    except RametError as error:
        return builds.end(db, row, builds.failure_of(error))
    if host_id is None:
        return None
    # A new name for each attempt, since an earlier one may have left a snapshot that is yet to be collected.
    snapshot_id, size = new_id("build-"), Resources(cpu_count=row.cpu_count, memory_mb=row.memory_mb, disk_mb=0)
    catalogue.add_snapshot(db, snapshot_id, row.team_id, host_id, size, has_memory=False)
    attempt = {"snapshot_id": snapshot_id, "attempts": row.attempts + 1, "job_log_count": 0}
    return builds.change(db, row.id, state=BuildState.BUILDING, host_id=host_id, worker_id=worker_id, **attempt)


class Dispatcher:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._run = plane, plane.database.run
        self.pace = Pace(plane.settings)
        self._jobs = Jobs(plane, self.pace)
        self._followed: set[str | None] = set()
        self._woken = asyncio.Event()
        self.jobs_done = 0

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            try:
                with suppress(DatabaseUnavailable):
                    await self._round()
            except Exception as error:
                log_failure("starting builds", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._plane.settings.poll_interval_s):
                    await self._woken.wait()

    async def _round(self) -> None:
        plane, followed = self._plane, set(self._followed)
        for job, build_id in (await plane.database.read(builds.held, plane.id)).items():
            if job not in followed and (row := await self._run(builds.take_over, build_id, job, plane.id)):
                self._follow(row, is_new=False)
        # One replica starts all imports, as the pace of each registry is in its memory.
        most, placement = plane.settings.import_concurrency * plane.leads, Placement(plane.fleet, plane.settings)
        while plane.accepting and (row := await self._run(begin_next, plane.id, placement, self.pace.closed(), most)):
            if row.has_ended:
                self.jobs_done += 1
            else:
                self.pace.started(row.lane)
                self._follow(row, is_new=True)

    def _follow(self, row: BuildRow, *, is_new: bool) -> None:
        async def follow() -> None:
            try:
                with suppress(
                    HostUnreachable, DatabaseUnavailable
                ):  # Others log an outage. The next round tries again.
                    await self._jobs.see_through(row, is_new=is_new)
                    self.jobs_done += 1
                    self.wake()
            finally:
                self._followed.discard(row.snapshot_id)

        self._followed.add(row.snapshot_id)
        self._plane.background.start("following a build", follow())
