"""A run's checkpoint: a snapshot of each of its rollouts, under one name.

The snapshots are ordinary ones, so they outlive their sandboxes and the run's lease. A restore starts no VM: it leaves
each rollout paused as its snapshot, for the trainer to resume at its own pace.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from controlplane import pausing
from controlplane.creation import paused_child_of
from controlplane.db import catalogue, events, lineage, quotas, runs, sandboxes, templates
from controlplane.db.database import moment, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.schema import run_checkpoints
from controlplane.lifecycle import Lifecycle
from controlplane.names import Reference
from controlplane.options import Options
from controlplane.plane import Plane
from controlplane.rollouts.rollback import roll_back
from controlplane.starting import scheduler_of
from controlplane.states import SHOWN_AS, State
from ramet.blame import End
from ramet.errors import Busy, Conflict, NotFound, SandboxGone, explain
from ramet.network_policy import NetworkPolicy
from ramet.rollout_wire import Checkpoint, Member
from ramet.web import failure

T = TypeVar("T")
Stored = dict[str, Any]
"""A `Member`, with `row` and `reward`: what it takes to make the sandbox anew."""

AT_ONCE = 32
TRIES = 3
_NO_ROLLOUTS = ("group", "grader", "baseline")
_KEPT = ("template_id", "template_name", "cpu_count", "memory_mb", "disk_mb", "root_id")
_C = run_checkpoints.c


def _of(team_id: str, run: str, name: str | None = None) -> ColumnElement[bool]:
    of_run = (_C.team_id == team_id) & (_C.run == run)
    return of_run if name is None else of_run & (_C.name == name)


def _view(row: Row[Any], members: Iterable[Stored] = ()) -> Checkpoint:
    count = row._mapping["count"]
    shown = [Member.model_validate(each) for each in members]
    return Checkpoint(
        name=row.name, created_at=moment(row.created_at), is_complete=count is not None, count=count or 0, members=shown
    )


def _require(db: Connection, team_id: str, run: str, name: str) -> Row[Any]:
    if row := db.execute(select(run_checkpoints).where(_of(team_id, run, name))).first():
        return row
    raise NotFound(f"The run {run} has no checkpoint {name!r}. `ramet runs show {run}` lists those that it has.")


def get(db: Connection, team_id: str, run: str, name: str) -> Checkpoint:
    return _view(row := _require(db, team_id, run, name), row.members)


def listed(db: Connection, team_id: str, run: str) -> list[Checkpoint]:
    """The oldest first."""
    runs.require(db, team_id, run)
    query = select(*_C["name", "created_at", "count"]).where(_of(team_id, run)).order_by(_C.created_at)
    return [_view(row) for row in db.execute(query)]


def remove(db: Connection, team_id: str, run: str, name: str) -> list[str]:
    """Returns its snapshots."""
    template_id = _require(db, team_id, run, name).template_id
    db.execute(delete(run_checkpoints).where(_of(team_id, run, name)))
    events.add_of_run(db, team_id, run, "checkpoint_deleted", name=name)
    return catalogue.untag(db, team_id, template_id) if templates.own(db, team_id, template_id) else []


def _begin(db: Connection, team_id: str, run: str, name: str) -> tuple[str, list[str]]:
    runs.require(db, team_id, run)
    if db.scalar(select(_C.name).where(_of(team_id, run, name))):
        raise Conflict(f"The run {run} has a checkpoint {name} already. Choose another name, or delete that one.")
    template_id = templates.ensure(db, team_id, None).id
    names = {"team_id": team_id, "run": run, "name": name, "template_id": template_id}
    db.execute(insert(run_checkpoints).values(**names, created_at=now(), members=[]))
    rows = sandboxes.of_run(db, team_id, run, SHOWN_AS)
    return template_id, sorted(row.id for row in rows if row.origin not in _NO_ROLLOUTS)


def _finish(db: Connection, team_id: str, run: str, name: str, members: list[Stored]) -> Checkpoint:
    count = sum("error" not in each for each in members)
    db.execute(update(run_checkpoints).where(_of(team_id, run, name)).values(count=count, members=members))
    events.add_of_run(db, team_id, run, "checkpoint_taken", name=name, sandboxes=count, failed=len(members) - count)
    return get(db, team_id, run, name)


def _name_pause(db: Connection, row: SandboxRow, template_id: str) -> bool:
    if (snapshot := pausing.paused_as(db, row)) is None:
        return False
    quotas.check(db, row.team_id, storing=1)
    catalogue.tag(db, row.team_id, Reference(None, template_id, row.id), snapshot.id, row.id)
    return True


def _stored(db: Connection, row: SandboxRow, snapshot: str) -> Stored:
    kept = {name: getattr(row, name) for name in _KEPT}
    kept |= {"network": row.network.model_dump(), "options": row.options.model_dump(), "secure": bool(row.access_token)}
    member = {"sandbox_id": row.id, "snapshot": snapshot, "metadata": row.metadata, "row": kept}
    return member | lineage.marks_of(db, row.team_id, row.id)


def _make_anew(db: Connection, team_id: str, run: str, member: Stored) -> str:
    target, kept = catalogue.resolve(db, team_id, member["snapshot"]), member["row"]
    quotas.check(db, team_id, storing=1)
    options = Options(**kept["options"])
    former = SandboxRow(
        **{name: kept[name] for name in _KEPT},
        parent_id=None,
        snapshot_id=None,
        next_snapshot_id=None,
        end_reason=None,
        id=member["sandbox_id"],
        team_id=team_id,
        host_id=target.host_id,
        state=State.ENDED,
        epoch=1,
        # A child gets a token of its own wherever its parent had one.
        access_token="some" if kept["secure"] else "",
        traffic_token=None if options.public_traffic else "some",
        metadata=member["metadata"],
        network=NetworkPolicy(**kept["network"]),
        options=options,
        run=run,
        started_at=0,
        ends_at=0,
    )
    row = paused_child_of(former, target.snapshot, "restore", options.retention_s)
    sandboxes.add_paused(db, replace(row, source=target.full_name, base_id=target.snapshot_id))
    return row.id


async def _each(work: Callable[[T], Awaitable[Stored | None]], items: Iterable[T]) -> list[Stored]:
    slots = asyncio.Semaphore(AT_ONCE)

    async def in_turn(item: T) -> Stored | None:
        async with slots:
            return await work(item)

    return [result for result in await asyncio.gather(*map(in_turn, items)) if result]


def _failed(error: Exception) -> Stored:
    return {"error": failure(explain(error)).model_dump(mode="json")}


class Checkpoints:
    def __init__(self, plane: Plane) -> None:
        self._plane, self._database, self._lifecycle = plane, plane.database, Lifecycle(plane)

    async def take(self, team_id: str, run: str, name: str) -> Checkpoint:
        """A rollout that cannot be captured is listed with its error. One that has just ended is left out."""
        template_id, sandbox_ids = await self._database.run(_begin, team_id, run, name)

        async def capture(sandbox_id: str) -> Stored | None:
            try:
                return await self._capture(team_id, sandbox_id, template_id)
            except Exception as error:
                is_over = isinstance(error, SandboxGone) and error.end in (End.KILLED, End.TIMED_OUT, End.EXPIRED)
                return None if is_over else {"sandbox_id": sandbox_id} | _failed(error)

        return await self._database.run(_finish, team_id, run, name, await _each(capture, sandbox_ids))

    async def _capture(self, team_id: str, sandbox_id: str, template_id: str) -> Stored:
        snapshot = f"{template_id}:{sandbox_id}"
        for _ in range(TRIES):
            row = await self._lifecycle.settled(team_id, sandbox_id)
            if row.state == State.PAUSED:
                if pause := await self._database.read(pausing.paused_as, row):
                    if not pause.durable:
                        await scheduler_of(self._plane).publisher.publish(pause.host_id, pause.id)
                    if await self._database.run(_name_pause, row, template_id):
                        return await self._database.read(_stored, row, snapshot)
                continue
            try:
                await self._lifecycle.snapshot(team_id, sandbox_id, snapshot)
            except NotFound:
                continue  # It was paused or has ended just now, and the next look tells which.
            return await self._database.read(_stored, row, snapshot)
        raise Busy(f"Sandbox {sandbox_id} kept being paused and resumed while it was to be captured.")

    async def restore(self, team_id: str, run: str, name: str) -> Checkpoint:
        row = await self._database.read(_require, team_id, run, name)
        if row._mapping["count"] is None:
            raise Conflict(f"The checkpoint {name} is still being taken, or was cut short. Restore an earlier one.")
        await self._database.read(runs.admit, team_id, run, ())

        async def restore(member: Stored) -> Stored:
            if "error" in member:
                return member
            try:
                return member | {"restored_as": await self._restore(team_id, run, member)}
            except Exception as error:
                return member | _failed(error)

        members = await _each(restore, row.members)
        await self._database.run(_note_restore, row, members)
        return _view(row, members)

    async def _restore(self, team_id: str, run: str, member: Stored) -> str:
        sandbox_id: str = member.get("latest") or member["sandbox_id"]
        try:
            await roll_back(self._plane, team_id, sandbox_id, member["snapshot"], stay_paused=True)
        except SandboxGone:
            sandbox_id = await self._database.run(_make_anew, team_id, run, member)
        await self._database.run(lineage.set_marks, sandbox_id, {name: member[name] for name in ("reward", "labels")})
        return sandbox_id


def _note_restore(db: Connection, row: Row[Any], restored: list[Stored]) -> None:
    """So that a second restore takes back the sandboxes that this one made, and makes no others beside them."""
    pairs = zip(row.members, restored, strict=True)
    members = [kept | ({"latest": each["restored_as"]} if "restored_as" in each else {}) for kept, each in pairs]
    db.execute(update(run_checkpoints).where(_of(row.team_id, row.run, row.name)).values(members=members))
    events.add_of_run(db, row.team_id, row.run, "checkpoint_restored", name=row.name)
