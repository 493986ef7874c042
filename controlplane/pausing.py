"""The transactions of captures and resumes, and of what a paused sandbox may be told. Each runs in its caller's."""

from typing import NamedTuple

from sqlalchemy import Connection

from controlplane.db import catalogue, events, quotas, runs, sandboxes, snapshots
from controlplane.db.catalogue import Tagged
from controlplane.db.database import deadline, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.snapshots import SnapshotRow
from controlplane.fleet.members import Fleet
from controlplane.names import Reference
from controlplane.states import State
from ramet.blame import End
from ramet.errors import InvalidRequest


class Origin(NamedTuple):
    """Which control plane makes a snapshot, and on what kind of host."""

    worker_id: str
    host_class: str | None
    disk_format: str | None


def origin(worker_id: str, fleet: Fleet, source: SandboxRow) -> Origin:
    facts = member.facts if (member := fleet.members.get(source.host_id)) else None
    return Origin(worker_id, facts.host_class, facts.disk_format) if facts else Origin(worker_id, None, None)


def add_snapshot(db: Connection, source: SandboxRow, snapshot_id: str, memory: bool, made: Origin) -> None:
    more = (made if memory else made._replace(host_class=None))._asdict()
    catalogue.add_snapshot(db, snapshot_id, source.team_id, source.host_id, source.resources, memory, **more)


def _check_storable(db: Connection, team_id: str, reference: Reference | None) -> None:
    """One that takes another's name takes its place in the quota too."""
    if not (reference and catalogue.is_tagged(db, team_id, reference)):
        quotas.check(db, team_id, storing=1)


def begin_snapshot(
    db: Connection, row: SandboxRow, reference: Reference | None, snapshot_id: str, memory: bool, made: Origin
) -> None:
    _check_storable(db, row.team_id, reference)
    add_snapshot(db, row, snapshot_id, memory, made)


def finish_snapshot(
    db: Connection, row: SandboxRow, reference: Reference | None, snapshot_id: str
) -> tuple[Tagged, list[str]]:
    """Also returns the snapshot that had its name before."""
    _check_storable(db, row.team_id, reference)  # Again, as it counts only from here on.
    snapshots.finish(db, snapshot_id, durable=True)
    snapshots.set_parent(db, snapshot_id, row.base_id)
    sandboxes.set_base(db, row.id, snapshot_id)
    tagged, replaced = catalogue.tag(db, row.team_id, reference, snapshot_id, row.id)
    events.add(db, row, "snapshot_taken", took=True, snapshot=tagged.full_name, has_memory=tagged.has_memory)
    return tagged, replaced


def begin_pause(
    db: Connection, row: SandboxRow, snapshot_id: str, memory: bool, end: End, made: Origin, *, is_asked_for: bool
) -> SandboxRow | None:
    """None if the sandbox is no longer as `row` saw it. No quota stands in the way of a pause of Ramet's own."""
    current = sandboxes.get(db, row.id)
    if current is None or (current.state, current.epoch, current.ends_at) != (State.RUNNING, row.epoch, row.ends_at):
        return None
    if is_asked_for:
        quotas.check(db, row.team_id, storing=1)
    add_snapshot(db, current, snapshot_id, memory, made)
    values = {"next_snapshot_id": snapshot_id, "end_code": end, "worker_id": made.worker_id}
    return sandboxes.move(db, current, State.PAUSING, **values)


def _at_rest(row: SandboxRow) -> dict[str, int | None]:
    """One in transit keeps its end, and its checkpoint too, as its host may vanish before the upload is done."""
    return {"checkpoint_id": None, "ends_at": now(), "expires_at": deadline(row.options.retention_s)}


def finish_pause(db: Connection, row: SandboxRow) -> SandboxRow | None:
    current = sandboxes.get(db, row.id) or row  # Its retention may have changed meanwhile.
    names = {"snapshot_id": row.next_snapshot_id, "next_snapshot_id": None}
    paused = sandboxes.move(db, row, State.PAUSED, **names, **({} if current.in_transit else _at_rest(current)))
    if paused:
        snapshots.finish(db, paused.snapshot_id)
    return paused


def _unchanged(db: Connection, row: SandboxRow) -> SandboxRow | None:
    """A paused sandbox can leave transit with no change of state or epoch."""
    current = sandboxes.get(db, row.id)
    seen = (row.state, row.epoch, row.end_code)
    return current if current and (current.state, current.epoch, current.end_code) == seen else None


def stay_paused(db: Connection, row: SandboxRow) -> SandboxRow | None:
    """A pause of a sandbox that is paused in transit."""
    if (current := _unchanged(db, row)) is None:
        return None
    kept = {"checkpoint_id": current.checkpoint_id} if current.is_at_checkpoint else {}  # Its resume tells of that.
    return sandboxes.set_down(db, current, end_code=End.PAUSED, **_at_rest(current) | kept)


def set_end(db: Connection, row: SandboxRow, ends_at: int) -> SandboxRow | None:
    return _unchanged(db, row) and sandboxes.set_end(db, row, ends_at)


def paused_as(db: Connection, row: SandboxRow) -> SnapshotRow | None:
    """None if the sandbox is no longer as `row` saw it."""
    return snapshots.require(db, row.snapshot_id) if _unchanged(db, row) else None


def begin_resume(db: Connection, row: SandboxRow, host_id: str, worker_id: str) -> SandboxRow | None:
    """`row` has the size to resume at, which is booked from here on."""
    if _unchanged(db, row) is None:
        return None
    if not row.in_transit:
        quotas.check(db, row.team_id, [row.resources])
        runs.admit(db, row.team_id, row.run, [row.resources], is_new=False)
    size = {"cpu_count": row.cpu_count, "memory_mb": row.memory_mb}
    return sandboxes.move(db, row, State.RESUMING, host_id=host_id, worker_id=worker_id, **size)


def undo_resume(db: Connection, row: SandboxRow) -> SandboxRow | None:
    """Only for a sandbox that its host does not run and never will, since it may now be resumed on another."""
    snapshot = snapshots.get(db, row.snapshot_id)
    before = {name: getattr(snapshot or row, name) for name in ("host_id", "cpu_count", "memory_mb")}
    return sandboxes.move(db, row, State.PAUSED, **before)


def undo_pause(db: Connection, row: SandboxRow) -> SandboxRow | None:
    return sandboxes.move(db, row, State.RUNNING, next_snapshot_id=None, end_code=None)


def set_retention(db: Connection, row: SandboxRow, retention_s: int | None) -> SandboxRow | None:
    options = row.options.model_copy(update={"retention_s": retention_s}).model_dump()
    expires_at = deadline(retention_s) if row.shown_as == "paused" else None
    if changed := sandboxes.change(db, row, options=options, expires_at=expires_at):
        events.add(db, changed, "retention_set", seconds=retention_s)
    return changed


def check_resizable(db: Connection, row: SandboxRow) -> None:
    if sandboxes.paused_with_memory(db, row):
        raise InvalidRequest(
            f"Restored memory keeps its size, cpuCount {row.cpu_count} and memoryMB {row.memory_mb}. To resume at "
            'another, boot from the files with on_resume={"action": "reboot", ...}.'
        )
