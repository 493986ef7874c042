"""What a sandbox's change of state leaves in the lineage and the audit trail. It is written in the same transaction."""

from sqlalchemy import Connection

from controlplane.db import events, lineage
from controlplane.db.sandbox_row import SandboxRow
from controlplane.states import State
from ramet.blame import End

_BEGINNINGS = {"create": "created", "restore": "restored", "group": "group_made"}


def begin(db: Connection, row: SandboxRow) -> None:
    """For one that has just started, or that is paused from the first."""
    lineage.add(db, row)
    origin, size = row.origin or "create", {"cpu_count": row.cpu_count, "memory_mb": row.memory_mb}
    events.add(db, row, _BEGINNINGS.get(origin, "forked"), took=True, origin=origin, source=row.source, **size)


def record(db: Connection, before: SandboxRow, row: SandboxRow) -> None:
    """For a change to a state in which no request is at work on it."""
    if (before.state, row.state) == (State.STARTING, State.RUNNING):
        return begin(db, row)
    lineage.follow(db, row)
    if row.state == State.ENDED:
        return events.add(db, row, "ended", code=row.end_code, blame=row.end.blame, reason=row.end_reason)
    if (before.state, row.state) == (State.PAUSING, State.RUNNING):
        return events.add(db, row, "pause_failed")
    if row.state == State.RUNNING:
        return events.add(db, row, "resumed", took=True, after=before.end_code)
    if before.state == State.RESUMING and row.snapshot_id == before.snapshot_id:
        return events.add(db, row, "resume_failed")
    if row.end == End.ROLLED_BACK:  # Its caller knows the snapshot's name, and has said so.
        return None
    return events.add(db, row, "rewound" if row.end == End.REWOUND else "paused", took=True, code=row.end_code)
