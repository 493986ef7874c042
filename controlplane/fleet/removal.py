"""Removing a host, which is the operator's word that it is gone for good. Nothing else judges a silent host."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from sqlalchemy import Connection, select

from controlplane import pausing
from controlplane.db import hosts, sandboxes, schema
from controlplane.db.sandbox_row import SandboxRow
from controlplane.fleet.members import HostState
from controlplane.moves.rewinds import restore_point
from controlplane.plane import Plane, _end_lost
from controlplane.states import State
from ramet.blame import End
from ramet.errors import Conflict, RametError
from ramet.host_wire import Losses

PATIENCE_S = 10
CONCURRENT_QUESTIONS = 16
_SNAPSHOTS, _SANDBOXES, _TAGS = schema.snapshots.c, schema.sandboxes.c, schema.template_tags.c


def _rows_on(db: Connection, host_id: str) -> list[SandboxRow]:
    return [row for each in hosts.expected_on(db, host_id) if (row := sandboxes.get(db, each.id))]


def _unpublished(db: Connection, host_id: str) -> set[str]:
    theirs = (_SNAPSHOTS.host_id == host_id, _SNAPSHOTS.durable.is_(False), _SNAPSHOTS.doomed.is_(False))
    return set(db.scalars(select(_SNAPSHOTS.id).where(*theirs)))


def _losses(db: Connection, host_id: str, lost: Collection[str]) -> Losses:
    running, checkpointed = [], []
    paused = select(_SANDBOXES.id).where(_SANDBOXES.state.in_((State.PAUSED, State.RESUMING)))
    named = select(_TAGS.team_id, schema.templates.c.name, _TAGS.template_id, _TAGS.tag)
    for row in _rows_on(db, host_id):
        if restore_point(db, row):
            checkpointed.append(row.id)
        elif row.state != State.RESUMING and not _has_paused(row, lost):
            running.append(row.id)
    tags = db.execute(named.join_from(schema.template_tags, schema.templates).where(_TAGS.snapshot_id.in_(lost)))
    return Losses(
        running=sorted(running),
        paused=sorted(db.scalars(paused.where(_SANDBOXES.snapshot_id.in_(lost)))),
        templates=sorted(f"{team}/{name or template_id}:{tag}" for team, name, template_id, tag in tags),
        checkpointed=sorted(checkpointed),
    )


def _has_paused(row: SandboxRow, lost: Collection[str]) -> bool:
    return row.state == State.PAUSING and row.next_snapshot_id not in lost


def _check_none_comes_back(db: Connection, host_id: str) -> None:
    if count := sum(1 for row in _rows_on(db, host_id) if restore_point(db, row)):
        raise Conflict(
            f"Host {host_id} has {count} sandboxes with checkpoints. Drain it or, if it is gone, wait until their "
            "lease has run out and they have come back on other hosts."
        )


def _write_off(db: Connection, host_id: str, lost: Collection[str]) -> None:
    for row in _rows_on(db, host_id):
        if restore_point(db, row):
            continue
        if row.state == State.RESUMING:
            pausing.undo_resume(db, row)
        elif _has_paused(row, lost):
            pausing.finish_pause(db, row)
        else:
            kept = sandboxes.change(db, row, snapshot_id=None) if row.snapshot_id in lost else row
            _end_lost(db, kept or row, f"its host, {host_id}, was removed", End.HOST_LOST)


def _remove(db: Connection, host_id: str, stored: Collection[str]) -> Losses:
    _check_none_comes_back(db, host_id)
    lost = _unpublished(db, host_id).difference(stored)
    losses = _losses(db, host_id, lost)
    _write_off(db, host_id, lost)
    hosts.remove(db, host_id)
    return losses


async def _stored(plane: Plane, host_id: str) -> set[str]:
    """Those of its snapshots that another host finds in the store, though the database has not heard of it."""
    found, slots = set[str](), asyncio.Semaphore(CONCURRENT_QUESTIONS)
    others = [member.id for member in plane.fleet.members.values() if member.answers and member.id != host_id]

    async def ask(number: int, snapshot_id: str) -> None:
        async with slots:
            with suppress(RametError):
                status = await plane.fleet.host(others[number % len(others)]).snapshot_status(snapshot_id)
                found.update([snapshot_id] if status and status.durable else [])

    if others:
        unpublished = await plane.database.read(_unpublished, host_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                await asyncio.gather(*(ask(*each) for each in enumerate(unpublished)))
    return found


async def foresee(plane: Plane, host_id: str) -> Losses:
    stored = await _stored(plane, host_id)
    return await plane.database.read(lambda db: _losses(db, host_id, _unpublished(db, host_id) - stored))


async def remove(plane: Plane, host_id: str) -> Losses:
    """If the host still answers, its VMs are stopped: afterwards nobody would."""
    await plane.database.read(_check_none_comes_back, host_id)
    await plane.database.run(hosts.set_state, host_id, HostState.CORDONED, "it is being removed")
    stored = await _stored(plane, host_id)
    if not plane.fleet.answers(host_id):
        return await plane.database.run(_remove, host_id, stored)
    # Now, since its watcher will end the rows of the VMs that it sees stopped.
    losses = await plane.database.read(lambda db: _losses(db, host_id, _unpublished(db, host_id) - stored))
    with suppress(RametError, TimeoutError):
        async with asyncio.timeout(PATIENCE_S):
            host = plane.fleet.host(host_id)
            runs = (await host.report()).running
            await asyncio.gather(*(host.stop(*run, End.HOST_LOST) for run in runs.items()), return_exceptions=True)
    await plane.database.run(_remove, host_id, stored)
    return losses


async def write_off_strays(plane: Plane) -> None:
    """Sandboxes on a host that is not in the cluster: one that was just removed, or the `local` of earlier days."""
    for host_id in await plane.database.read(hosts.named_but_absent):
        lost = await plane.database.read(_unpublished, host_id)
        await plane.database.run(_write_off_if_absent, host_id, lost)


def _write_off_if_absent(db: Connection, host_id: str, lost: Collection[str]) -> None:
    if (row := hosts.get(db, host_id)) is None or row.public_key is None:
        _write_off(db, host_id, lost)
