"""Queries on where a snapshot is, and where it can run. Each runs inside its caller's transaction."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from sqlalchemy import Connection, bindparam, select, update

from controlplane.db.schema import snapshots
from ramet.errors import RametError
from ramet.wire import SnapshotStatus


@dataclass(frozen=True)
class SnapshotRow:
    id: str
    host_id: str
    """The host that made it, and the only one that has it until it is durable."""
    has_memory: bool
    cpu_count: int
    memory_mb: int
    durable: bool
    """It is known to be in the blob store."""
    host_class: str | None
    disk_format: str | None
    base_layer: str | None


_BY_ID = select(*(snapshots.c[each.name] for each in fields(SnapshotRow))).where(
    snapshots.c.id == bindparam("id"), snapshots.c.doomed.is_(False)
)


def get(db: Connection, snapshot_id: str | None) -> SnapshotRow | None:
    """None also for one that is being deleted."""
    row = db.execute(_BY_ID, {"id": snapshot_id}).first()
    return SnapshotRow(*row) if row else None


def require(db: Connection, snapshot_id: str | None) -> SnapshotRow:
    """Call it before making a row name a snapshot that nothing else holds."""
    if row := get(db, snapshot_id):
        return row
    raise RametError(f"Snapshot {snapshot_id} was deleted, as the control plane that made it was taken for dead.")


def finish(db: Connection, snapshot_id: str | None, *, durable: bool = False) -> None:
    """No control plane is making it any more."""
    values = {"worker_id": None, "durable": True} if durable else {"worker_id": None}
    db.execute(update(snapshots).where(snapshots.c.id == snapshot_id).values(values))


def set_parent(db: Connection, snapshot_id: str, parent_id: str | None) -> None:
    db.execute(update(snapshots).where(snapshots.c.id == snapshot_id).values(parent_id=parent_id))


def parents(db: Connection, snapshot_ids: Collection[str]) -> dict[str, str | None]:
    query = select(snapshots.c.id, snapshots.c.parent_id).where(snapshots.c.id.in_(snapshot_ids))
    return {row.id: row.parent_id for row in db.execute(query)}


def record_status(db: Connection, snapshot_id: str, status: SnapshotStatus) -> SnapshotRow | None:
    """Take a host's word. What it leaves unsaid stays, and what was durable once remains so."""
    if said := {name: value for name, value in status.model_dump().items() if value and name in snapshots.c}:
        db.execute(update(snapshots).where(snapshots.c.id == snapshot_id).values(said))
    return get(db, snapshot_id)
