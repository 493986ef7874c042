"""The transactions that give up a run, and take its sandbox back to a checkpoint. It is then in transit."""

from sqlalchemy import Connection

from controlplane import pausing
from controlplane.db import sandboxes, snapshots
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.snapshots import SnapshotRow
from controlplane.states import State
from ramet.blame import End

_HAS_RUN = (State.RUNNING, State.PAUSING)


def restore_point(db: Connection, row: SandboxRow) -> SnapshotRow | None:
    """Its checkpoint or its pause, whichever is in the blob store. Only for one that asked for checkpoints."""
    if not row.options.checkpoint_s or row.state in (State.STARTING, State.ENDED):
        return None
    names = (row.checkpoint_id, row.snapshot_id) if row.state in _HAS_RUN else (row.snapshot_id, row.checkpoint_id)
    found = (snapshots.get(db, name) for name in names if name)
    return next((snapshot for snapshot in found if snapshot and snapshot.durable), None)


def rewind(db: Connection, row: SandboxRow) -> SandboxRow | None:
    """For a run that is known to have stopped. None if there is nothing to go back to, or `row` is out of date."""
    current = sandboxes.get(db, row.id)
    if current is None or (current.state, current.epoch, current.host_id) != (row.state, row.epoch, row.host_id):
        return None
    if (snapshot := restore_point(db, current)) is None:
        return None
    if current.state not in _HAS_RUN and snapshot.id == current.snapshot_id:  # It has lost nothing.
        return pausing.undo_resume(db, current) if current.state == State.RESUMING else current
    # A pause holds the sandbox as it was when it was resumed.
    taken_at = max(current.checkpointed_at or 0, current.started_at)
    values = {
        "snapshot_id": snapshot.id,
        "next_snapshot_id": None,
        "checkpoint_id": snapshot.id,
        "checkpointed_at": taken_at,
        "end_code": End.REWOUND,
        "rewinds": current.rewinds + 1,
        "rewound_to": taken_at,
    }
    return sandboxes.set_down(db, current, **values)
