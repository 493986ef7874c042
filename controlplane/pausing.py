"""The transactions of a pause, and of what a paused sandbox may be told. Each runs inside its caller's."""

from sqlalchemy import Connection

from controlplane.db import catalogue, sandboxes
from controlplane.db.database import SECOND, now
from controlplane.db.sandboxes import SandboxRow
from controlplane.states import State
from ramet.blame import End
from ramet.errors import InvalidRequest


def add_snapshot(db: Connection, source: SandboxRow, snapshot_id: str, memory: bool) -> None:
    catalogue.add_snapshot(db, snapshot_id, source.team_id, source.host_id, source.resources, has_memory=memory)


def begin_pause(db: Connection, row: SandboxRow, snapshot_id: str, memory: bool, end: End) -> SandboxRow | None:
    """None if the sandbox is no longer as `row` saw it."""
    current = sandboxes.get(db, row.id)
    if current is None or (current.state, current.ends_at) != (State.RUNNING, row.ends_at):
        return None
    add_snapshot(db, current, snapshot_id, memory)
    return sandboxes.move(db, current, State.PAUSING, next_snapshot_id=snapshot_id, end_code=end)


def _expiry(retention_s: int | None) -> int | None:
    return None if retention_s is None else now() + retention_s * SECOND


def finish_pause(db: Connection, row: SandboxRow) -> SandboxRow | None:
    current = sandboxes.get(db, row.id) or row  # Its retention may have changed meanwhile.
    times = {"ends_at": now(), "expires_at": _expiry(current.options.retention_s)}
    return sandboxes.move(db, row, State.PAUSED, snapshot_id=row.next_snapshot_id, next_snapshot_id=None, **times)


def undo_pause(db: Connection, row: SandboxRow) -> SandboxRow | None:
    return sandboxes.move(db, row, State.RUNNING, next_snapshot_id=None, end_code=None)


def set_retention(db: Connection, row: SandboxRow, retention_s: int | None) -> SandboxRow | None:
    options = row.options.model_copy(update={"retention_s": retention_s}).model_dump()
    expires_at = _expiry(retention_s) if row.state in (State.PAUSED, State.RESUMING) else None
    return sandboxes.change(db, row, options=options, expires_at=expires_at)


def check_resizable(db: Connection, row: SandboxRow) -> None:
    if sandboxes.paused_with_memory(db, row):
        raise InvalidRequest(
            f"Restored memory keeps its size, cpuCount {row.cpu_count} and memoryMB {row.memory_mb}. To resume at "
            'another, boot from the files with on_resume={"action": "reboot", ...}.'
        )
