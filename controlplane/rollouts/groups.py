"""A group: a sandbox's present state, held still so that any number can be forked from it, at any time.

It is a paused sandbox that has never run. So it has a place in the lineage and in quotas, and expires by itself.
"""

from dataclasses import replace

from sqlalchemy import Connection

from controlplane import pausing
from controlplane.creation import paused_child_of
from controlplane.db import quotas, runs, sandboxes, snapshots
from controlplane.db.sandbox_row import SandboxRow
from controlplane.plane import Plane
from controlplane.starting import scheduler_of
from controlplane.states import State, about
from ramet.errors import Busy
from ramet.ids import new_id
from ramet.telemetry.phases import lap, timed
from ramet.wire import Capture


def _admit(db: Connection, parent: SandboxRow) -> None:
    quotas.check(db, parent.team_id, storing=1)
    runs.admit(db, parent.team_id, parent.run, ())


def _begin(db: Connection, parent: SandboxRow, snapshot_id: str, made: pausing.Origin) -> None:
    _admit(db, parent)
    pausing.add_snapshot(db, parent, snapshot_id, True, made)


def _add(db: Connection, parent: SandboxRow, snapshot_id: str, keep_s: int) -> SandboxRow:
    _admit(db, parent)
    if parent.state != State.PAUSED:
        snapshots.finish(db, snapshot_id, durable=True)
    elif pausing.paused_as(db, parent) is None:
        raise Busy(f"Sandbox {parent.id} was resumed or killed just as a group was to be made of it.")
    row = paused_child_of(parent, snapshots.require(db, snapshot_id), "group", keep_s)
    row = replace(row, options=row.options.model_copy(update={"group_keep_s": keep_s}))
    sandboxes.add_paused(db, row)
    return row


async def make_group(plane: Plane, parent: SandboxRow, keep_s: int) -> SandboxRow:
    """`parent` is running or paused."""
    if parent.state == State.PAUSED:
        return await plane.database.run(_add, parent, parent.snapshot_id or "", keep_s)
    snapshot_id = new_id("snap-")
    try:
        with plane.working_on(snapshot_id), timed("controlplane", "group", parent.id):
            await plane.database.run(_begin, parent, snapshot_id, pausing.origin(plane.id, plane.fleet, parent))
            lap("record")
            with about(parent.id):
                request = Capture(epoch=parent.epoch, snapshot_id=snapshot_id, purpose="snapshot")
                await plane.fleet.host(parent.host_id).capture(parent.id, request)
            lap("host")
            group = await plane.database.run(_add, parent, snapshot_id, keep_s)
            lap("confirm")
            scheduler_of(plane).publisher.publish_later(parent.host_id, snapshot_id)
            return group
    finally:
        await plane.collect(snapshot_id)
