"""The life of a sandbox: create, fork, pause, resume, snapshot, kill. It knows no HTTP.

Each step is recorded before the host is asked to take it, and confirmed after. If the confirmation finds that the
sandbox was killed meanwhile, the step is undone. If the host does not answer, the reconciler learns what it did.
"""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from controlplane import policies
from controlplane.db import catalogue, sandboxes
from controlplane.db.catalogue import Tagged
from controlplane.db.database import SECOND, now
from controlplane.db.sandboxes import SandboxRow
from controlplane.names import Reference
from controlplane.plane import Plane
from controlplane.states import SHOWN_AS, UNDER_WAY, State
from ramet.errors import Busy, Conflict, HostUnreachable, InvalidRequest, NotFound, RametError, SandboxGone, explain
from ramet.ids import new_id
from ramet.network_policy import NetworkPolicy
from ramet.wire import Capture, Start

SETTLE_TIMEOUT_S = 45
SETTLE_POLL_S = 0.02
RESUMED_FOR_S = 300


@dataclass(frozen=True)
class NewSandbox:
    template: str
    timeout_s: int
    metadata: dict[str, str] = field(default_factory=dict)
    envs: dict[str, str] = field(default_factory=dict)
    cpu_count: int | None = None
    memory_mb: int | None = None
    from_disk: bool = False
    network: NetworkPolicy = field(default_factory=NetworkPolicy)
    """Also for a sandbox from a snapshot, whatever policy the snapshot's source had."""


def _not_found(sandbox_id: str, why: str | None) -> NotFound:
    return NotFound(f"Sandbox {sandbox_id[:100]} was not found{f': {why}' if why else ''}.")


@contextmanager
def _about(row: SandboxRow) -> Iterator[None]:
    try:
        yield
    except SandboxGone as gone:
        raise _not_found(row.id, str(gone)) from None


def _add_from_template(db: Connection, sandbox_id: str, team_id: str, wanted: NewSandbox) -> SandboxRow:
    template = catalogue.resolve(db, team_id, wanted.template)
    size = (wanted.cpu_count or template.cpu_count, wanted.memory_mb or template.memory_mb)
    if template.has_memory and not wanted.from_disk and size != (template.cpu_count, template.memory_mb):
        raise InvalidRequest(
            f"cpuCount and memoryMB cannot differ from the snapshot's, {template.cpu_count} and {template.memory_mb}."
        )
    row = SandboxRow(
        parent_id=None,
        next_snapshot_id=None,
        end_reason=None,
        id=sandbox_id,
        team_id=team_id,
        host_id=template.host_id,
        state=State.STARTING,
        epoch=1,
        template_id=template.template_id,
        template_name=template.name,
        snapshot_id=template.snapshot_id,
        cpu_count=size[0],
        memory_mb=size[1],
        disk_mb=template.disk_mb,
        access_token=secrets.token_hex(24),
        metadata=wanted.metadata,
        network=wanted.network,
        started_at=now(),
        ends_at=now(),
    )
    sandboxes.add(db, [row])
    return row


def _add_snapshot(db: Connection, source: SandboxRow, snapshot_id: str) -> None:
    catalogue.add_snapshot(db, snapshot_id, source.team_id, source.host_id, source.resources, has_memory=True)


def _begin_pause(db: Connection, row: SandboxRow, snapshot_id: str) -> SandboxRow | None:
    current = sandboxes.get(db, row.id)
    if current is None or current.state != State.RUNNING:
        return None
    _add_snapshot(db, current, snapshot_id)
    return sandboxes.move(db, current, State.PAUSING, next_snapshot_id=snapshot_id)


def finish_pause(db: Connection, row: SandboxRow) -> SandboxRow | None:
    return sandboxes.move(db, row, State.PAUSED, snapshot_id=row.next_snapshot_id, next_snapshot_id=None, ends_at=now())


def undo_pause(db: Connection, row: SandboxRow) -> SandboxRow | None:
    return sandboxes.move(db, row, State.RUNNING, next_snapshot_id=None)


class Lifecycle:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._host, self._run = plane, plane.host, plane.database.run
        self._run_unsynced = plane.database.run_unsynced

    async def get(self, team_id: str, sandbox_id: str) -> SandboxRow:
        row = await self._run(sandboxes.get, sandbox_id)
        if row is None or row.team_id != team_id:
            raise _not_found(sandbox_id, None)
        if row.state not in SHOWN_AS:
            raise _not_found(sandbox_id, row.end_reason)
        return row

    async def _settled(self, team_id: str, sandbox_id: str) -> SandboxRow:
        """The sandbox once it is running or paused. The SDK would read a 409 for "busy" as "already paused"."""
        for _ in range(int(SETTLE_TIMEOUT_S / SETTLE_POLL_S)):
            row = await self.get(team_id, sandbox_id)
            if row.state not in UNDER_WAY:
                return row
            await asyncio.sleep(SETTLE_POLL_S)
        raise Busy(f"Sandbox {sandbox_id} is still {row.state}.")

    async def _running(self, team_id: str, sandbox_id: str, refusal: type[RametError]) -> SandboxRow:
        row = await self._settled(team_id, sandbox_id)
        if row.state == State.PAUSED:
            raise refusal(f"Sandbox {sandbox_id} is paused. Connect to it to resume it.")
        return row

    async def _stop(self, row: SandboxRow) -> None:
        with suppress(HostUnreachable):  # The reconciler stops whatever runs against the database's word.
            await self._host.stop(row.id, row.epoch)

    async def _launch(self, row: SandboxRow, timeout_s: int, envs: dict[str, str], from_disk: bool) -> SandboxRow:
        """Take a sandbox that is starting or resuming to running, or back to where it came from."""
        assert row.snapshot_id is not None
        is_new = row.state == State.STARTING
        identity = {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": row.id, "E2B_TEMPLATE_ID": row.template_id}
        request = Start(
            epoch=row.epoch,
            snapshot_id=row.snapshot_id,
            resources=row.resources,
            access_token=row.access_token,
            envs=envs | identity,
            from_disk=from_disk,
            network=row.network,
        )
        try:
            await self._host.start(row.id, request)
        except Exception as error:
            if is_new:
                await self._run(sandboxes.end, row, f"it failed to start: {explain(error)}")
            else:
                await self._run(sandboxes.move, row, State.PAUSED)
            if isinstance(error, NotFound):  # A 404 would say that the sandbox itself does not exist.
                raise RametError(f"Sandbox {row.id} failed to start: {str(error).rstrip('.')}.") from None
            raise
        times = {"started_at": now(), "ends_at": now() + timeout_s * SECOND}
        if is_new:
            running = await self._run_unsynced(sandboxes.move, row, State.RUNNING, snapshot_id=None, **times)
        else:
            running = await self._run(sandboxes.move, row, State.RUNNING, **times)
        if running is None:
            await self._stop(row)
            raise _not_found(row.id, "it was killed while it started")
        return running

    async def create(self, team_id: str, wanted: NewSandbox) -> SandboxRow:
        self._plane.check_accepting()
        sandbox_id = new_id()
        with self._plane.working_on(sandbox_id):
            row = await self._run_unsynced(_add_from_template, sandbox_id, team_id, wanted)
            return await self._launch(row, wanted.timeout_s, wanted.envs, wanted.from_disk)

    async def connect(self, team_id: str, sandbox_id: str, timeout_s: int, *, reboot: bool) -> tuple[SandboxRow, bool]:
        """Also says whether the sandbox had to be resumed. A running one's life is only ever extended."""
        while True:
            row = await self._settled(team_id, sandbox_id)
            if row.state == State.RUNNING:
                ends_at = now() + timeout_s * SECOND
                if extended := (row if row.ends_at >= ends_at else await self._run(sandboxes.extend, row, ends_at)):
                    return extended, False
                continue
            self._plane.check_accepting()
            with self._plane.working_on(row.id):
                if resuming := await self._run(sandboxes.move, row, State.RESUMING):
                    return await self._launch(resuming, timeout_s, {}, reboot), True

    async def set_timeout(self, team_id: str, sandbox_id: str, timeout_s: int) -> None:
        while True:
            row = await self._running(team_id, sandbox_id, NotFound)
            if await self._run(sandboxes.set_end, row, now() + timeout_s * SECOND):
                return

    async def update_network(self, team_id: str, sandbox_id: str, policy: NetworkPolicy) -> None:
        while True:
            row = await self._running(team_id, sandbox_id, NotFound)
            with _about(row):
                if await policies.change(self._plane, row, policy):
                    return

    async def pause(self, team_id: str, sandbox_id: str, *, require_answer: bool = False) -> None:
        snapshot_id, row = new_id("snap-"), None
        try:
            with self._plane.working_on(sandbox_id, snapshot_id):
                while row is None:
                    row = await self._run(_begin_pause, await self._running(team_id, sandbox_id, Conflict), snapshot_id)
                request = Capture(
                    epoch=row.epoch, snapshot_id=snapshot_id, purpose="pause", require_answer=require_answer
                )
                try:
                    with _about(row):
                        await self._host.capture(row.id, request)
                except HostUnreachable:
                    raise  # The snapshot may be all that is left of the sandbox, so the row must keep naming it.
                except Exception:
                    await self._run(undo_pause, row)
                    raise
                if not await self._run(finish_pause, row):
                    raise _not_found(row.id, "it was killed while it paused")
        finally:
            await self._plane.collect(snapshot_id, row.snapshot_id if row else None)

    async def fork(self, team_id: str, sandbox_id: str, count: int, timeout_s: int) -> list[SandboxRow | RametError]:
        parent = await self._running(team_id, sandbox_id, Conflict)
        self._plane.check_accepting()
        snapshot_id = new_id("snap-")
        child = replace(parent, state=State.STARTING, epoch=1, parent_id=parent.id, snapshot_id=snapshot_id)
        children = [replace(child, id=new_id(), access_token=secrets.token_hex(24)) for _ in range(count)]
        try:
            with self._plane.working_on(snapshot_id, *(row.id for row in children)):
                await self._run_unsynced(_add_snapshot, parent, snapshot_id)
                with _about(parent):
                    await self._host.capture(
                        parent.id, Capture(epoch=parent.epoch, snapshot_id=snapshot_id, purpose="fork")
                    )
                await self._run_unsynced(sandboxes.add, children)
                launches = (self._launch(row, timeout_s, {}, from_disk=False) for row in children)
                results = await asyncio.gather(*launches, return_exceptions=True)
        finally:
            await self._plane.collect(snapshot_id)
        return [result if isinstance(result, SandboxRow) else explain(result) for result in results]

    async def snapshot(self, team_id: str, sandbox_id: str, name: str | None) -> Tagged:
        reference = Reference.for_naming(name, team_id) if name else None
        if reference:
            await self._run(catalogue.check_name_is_free, reference)
        row = await self._running(team_id, sandbox_id, NotFound)
        snapshot_id, replaced = new_id("snap-"), list[str]()
        try:
            with self._plane.working_on(snapshot_id):
                await self._run(_add_snapshot, row, snapshot_id)
                with _about(row):
                    await self._host.capture(
                        row.id, Capture(epoch=row.epoch, snapshot_id=snapshot_id, purpose="snapshot")
                    )
                tagged, replaced = await self._run(catalogue.tag, team_id, reference, snapshot_id, row.id)
                return tagged
        finally:
            await self._plane.collect(snapshot_id, *replaced)

    async def delete_snapshot(self, team_id: str, name: str) -> None:
        await self._plane.collect(*await self._run(catalogue.untag, team_id, name))

    async def resume_for_traffic(self, row: SandboxRow) -> None:
        """For a sandbox with `resume_on_traffic`. Returns once it runs, whoever resumed it."""
        await self.connect(row.team_id, row.id, RESUMED_FOR_S, reboot=False)

    async def kill(self, team_id: str, sandbox_id: str) -> None:
        while True:
            row = await self.get(team_id, sandbox_id)
            if await self._run(sandboxes.end, row, "it was killed"):
                break
        await self._stop(row)
        await self._plane.collect(row.snapshot_id, row.next_snapshot_id)
