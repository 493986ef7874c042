"""Takes a sandbox from a snapshot to running: on the one host, or in a cluster on whichever will have it."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from sqlalchemy import Connection

from controlplane import pausing
from controlplane.db import sandboxes
from controlplane.db.database import SECOND, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.snapshots import SnapshotRow
from controlplane.moves.leases import Leases
from controlplane.plane import Plane
from controlplane.scheduler.needs import Need
from controlplane.scheduler.placing import Scheduler
from controlplane.scheduler.search import Search, may_have_started
from controlplane.states import State, not_found
from ramet.blame import End
from ramet.errors import HostUnreachable, NotFound, RametError, explain
from ramet.telemetry.phases import lap, timed
from ramet.wire import Start

_schedulers = WeakKeyDictionary[Plane, Scheduler]()


def scheduler_of(plane: Plane) -> Scheduler:
    if plane not in _schedulers:
        _schedulers[plane] = Scheduler(plane.database, plane.fleet, plane.settings, plane.background)
    return _schedulers[plane]


@dataclass(frozen=True)
class Launch:
    timeout_s: int | None
    """None keeps its times as they are."""
    envs: dict[str, str] = field(default_factory=dict)
    from_disk: bool = False
    bare: bool = False


def _rehome(row: SandboxRow) -> Callable[[Connection, str], SandboxRow | None]:
    return lambda db, host_id: sandboxes.change(db, row, host_id=host_id, epoch=row.epoch + 1)


class Starter:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._fleet, self._scheduler = plane, plane.fleet, scheduler_of(plane)
        self._run, self._run_unsynced = plane.database.run, plane.database.run_unsynced
        self._leases = Leases(plane)

    def search(self, snapshot: SnapshotRow, need: Need, *, waits: bool = True) -> Search:
        return Search(self._scheduler, self._fleet, snapshot, need, self._scheduler.wait_s if waits else 0)

    async def resume(
        self, row: SandboxRow, launch: Launch, size: tuple[int, int] | None = None, on: str | None = None
    ) -> SandboxRow | None:
        """None if the sandbox is no longer as `row` saw it. `size` is its CPUs and memory."""
        wanted = replace(row, cpu_count=size[0], memory_mb=size[1]) if size else row

        def begin(db: Connection, host_id: str) -> SandboxRow | None:
            return pausing.begin_resume(db, wanted, host_id, self._plane.id)

        with self._plane.working_on(row.id), timed("controlplane", "resume", row.id):
            if not self._fleet.is_cluster:
                search, resuming = None, await self._run(begin, row.host_id)
            elif snapshot := await self._plane.database.read(pausing.paused_as, row):
                need = Need.of(wanted.resources, snapshot, from_disk=launch.from_disk)
                need = replace(need, home=snapshot.host_id, only=on, even_if_cordoned=on is not None)
                search = self.search(snapshot, need, waits=not row.in_transit)
                resuming = await search.book(row.id, begin)
            else:
                return None
            lap("place")
            return resuming and await self.launch(resuming, launch, search)

    def _request(self, row: SandboxRow, launch: Launch) -> Start:
        assert row.snapshot_id is not None
        identity = {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": row.id, "E2B_TEMPLATE_ID": row.template_id}
        return Start(
            epoch=row.epoch,
            snapshot_id=row.snapshot_id,
            resources=row.resources,
            access_token=row.access_token,
            envs=launch.envs | identity,
            from_disk=launch.from_disk,
            bare=launch.bare,
            resumes=row.state != State.STARTING,
            network=row.network,
            leased=self._fleet.is_cluster and row.options.checkpoint_s is not None,
            rewound_to=row.rewound_to if row.is_at_checkpoint else None,
        )

    async def _start(self, row: SandboxRow, launch: Launch) -> None:
        with self._scheduler.ranking.starting_on(row.host_id):
            if row.options.checkpoint_s:
                await self._leases.cover(row)
            await self._fleet.host(row.host_id).start(row.id, self._request(row, launch))
        lap("host")

    async def launch(self, row: SandboxRow, launch: Launch, search: Search | None) -> SandboxRow:
        """Take a sandbox that is starting or resuming to running, or back to where it came from."""
        try:
            while True:
                began_at = time.monotonic()
                try:
                    await self._start(row, launch)
                    break
                except Exception as error:
                    if search is None:
                        raise
                    search.note_failure(row.host_id, error, began_at)
                if (moved := await search.book(row.id, _rehome(row))) is None:
                    raise not_found(row.id, "it was killed while it started", End.KILLED)
                row = moved
        except Exception as error:
            # A 404 would say that the sandbox itself does not exist.
            if await self._give_up(row, error) and isinstance(error, NotFound):
                raise RametError(f"Sandbox {row.id} failed to start: {str(error).rstrip('.')}.") from None
            raise
        if search:
            search.note_success(row.host_id)
        return await self._confirm(row, launch.timeout_s)

    async def _give_up(self, row: SandboxRow, error: Exception) -> SandboxRow | None:
        if row.state == State.STARTING:
            return await self._run(sandboxes.end, row, f"it failed to start: {explain(error)}", End.NOT_STARTED)
        if self._fleet.is_cluster and may_have_started(error):
            # Called paused, it could be resumed elsewhere while it runs there. It stays until that host has stopped it.
            return await self._run(sandboxes.change, row, worker_id=None)
        return await self._run(pausing.undo_resume, row)

    async def _confirm(self, row: SandboxRow, timeout_s: int | None) -> SandboxRow:
        times = {} if timeout_s is None else {"started_at": now(), "ends_at": now() + timeout_s * SECOND}
        if row.state == State.STARTING:
            running = await self._run_unsynced(sandboxes.move, row, State.RUNNING, snapshot_id=None, **times)
        else:
            running = await self._run(sandboxes.move, row, State.RUNNING, expires_at=None, end_code=None, **times)
        if running is None:
            await self.stop(row)
            raise not_found(row.id, "it was killed while it started", End.KILLED)
        lap("confirm")
        return running

    async def stop(self, row: SandboxRow, end: End = End.KILLED) -> None:
        """The reconciler stops whatever runs against the database's word, so no host that is away is waited for."""
        if not self.is_away(row.host_id):
            with suppress(HostUnreachable):
                await self._fleet.host(row.host_id).stop(row.id, row.epoch, end)

    def is_away(self, host_id: str) -> bool:
        return self._fleet.is_cluster and not self._fleet.answers(host_id)
