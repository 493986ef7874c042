"""Takes a host's word for a sandbox where the database has gone back in time, as after a restore from a backup.

An epoch and a snapshot are on record before any host hears of them. So a host that has a later epoch than the row, or a
pause that has no row, proves that the record is out of date. The latest epoch wins, in whichever order hosts report.
That may undo an end which the old record led to, but never a kill.
"""

import structlog
from sqlalchemy import Connection, select, update

from controlplane.db import catalogue, events, lineage, sandboxes, schema, snapshots
from controlplane.db.database import SECOND, deadline, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.hosts import Host
from controlplane.moves.leases import Leases
from controlplane.plane import Plane
from controlplane.states import State
from ramet.blame import End
from ramet.wire import Pause, SnapshotStatus

log = structlog.get_logger()

SHORTEST_TIMEOUT_S = 3600
"""The timeout that a run was given is lost with the rest."""
ROWS_PER_QUERY = 500
_FORGOTTEN = dict.fromkeys(
    ("snapshot_id", "next_snapshot_id", "checkpoint_id", "worker_id", "end_code", "end_reason", "expires_at")
)


def is_behind(row: SandboxRow, epoch: int) -> bool:
    return row.epoch < epoch and row.end != End.KILLED


def _missed(row: SandboxRow, pause: Pause) -> bool:
    knew_of_it = row.state == State.PAUSED or row.end in (End.KILLED, End.EXPIRED, End.HOST_LOST)
    return is_behind(row, pause.epoch) or (row.epoch == pause.epoch and not knew_of_it)


def _rewrite(db: Connection, row: SandboxRow, **values: object) -> None:
    """Past the state machine, since any number of its steps may be missing."""
    db.execute(update(schema.sandboxes).where(schema.sandboxes.c.id == row.id).values(_FORGOTTEN | values))
    if rewritten := sandboxes.get(db, row.id):
        lineage.follow(db, rewritten)
        events.add(db, rewritten, "recovered", state=rewritten.state)


def _record_run(db: Connection, sandbox_id: str, host_id: str, epoch: int) -> SandboxRow | None:
    if (row := sandboxes.get(db, sandbox_id)) is None or not is_behind(row, epoch):
        return None
    ends_at = max(row.ends_at, now() + max(row.options.timeout_s, SHORTEST_TIMEOUT_S) * SECOND)
    _rewrite(db, row, state=State.RUNNING, host_id=host_id, epoch=epoch, started_at=now(), ends_at=ends_at)
    return row


async def keep_run(plane: Plane, host: Host, sandbox_id: str, epoch: int) -> None:
    if row := await plane.database.run(_record_run, sandbox_id, host.id, epoch):
        log.warning("the database was behind; kept a sandbox that runs", sandbox=row.id, host=host.id, epoch=epoch)
        if row.options.checkpoint_s:
            await Leases(plane).renew(host.id)


def _unrecorded(db: Connection, pauses: dict[str, Pause]) -> list[str]:
    names = [pause.snapshot_id for pause in pauses.values()]
    known = set(db.scalars(select(schema.snapshots.c.id).where(schema.snapshots.c.id.in_(names))))
    rows = (sandboxes.get(db, name) for name, pause in pauses.items() if pause.snapshot_id not in known)
    return [row.id for row in rows if row and _missed(row, pauses[row.id])]


def _record_pause(db: Connection, sandbox_id: str, host_id: str, pause: Pause, status: SnapshotStatus) -> bool:
    if not _unrecorded(db, {sandbox_id: pause}) or (row := sandboxes.get(db, sandbox_id)) is None:
        return False
    catalogue.add_snapshot(db, pause.snapshot_id, row.team_id, host_id, row.resources, status.host_class is not None)
    snapshots.record_status(db, pause.snapshot_id, status)
    expires_at = deadline(row.options.retention_s)
    # Never in transit, whatever the pause was for: it would be resumed before the host that runs it has reported.
    at_rest = {"state": State.PAUSED, "end_code": End.PAUSED, "ends_at": now(), "expires_at": expires_at}
    _rewrite(db, row, host_id=host_id, epoch=pause.epoch, snapshot_id=pause.snapshot_id, **at_rest)
    return True


async def keep_pauses(plane: Plane, host: Host) -> None:
    """Call it before the host's sandboxes are judged by a database that may have been replaced."""
    pauses = list((await host.pauses()).items())
    for at in range(0, len(pauses), ROWS_PER_QUERY):
        some = dict(pauses[at : at + ROWS_PER_QUERY])
        # In this order, since a snapshot that is deleted loses its row last.
        for name in await plane.database.read(_unrecorded, some):
            if (status := await host.snapshot_status(some[name].snapshot_id)) is None:
                continue
            if await plane.database.run(_record_pause, name, host.id, some[name], status):
                log.warning("the database was behind; kept a sandbox that is paused", sandbox=name, host=host.id)
