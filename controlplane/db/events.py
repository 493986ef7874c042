"""Queries on the audit trail. Each runs inside its caller's transaction."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, func, insert, select, text

from controlplane.db.database import moment, now
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.schema import events
from ramet.audit_wire import Event
from ramet.telemetry.context import caller_key
from ramet.telemetry.phases import elapsed_ms

_INSERT = insert(events).inline()
_WRITERS = text(
    "SELECT virtualtransaction FROM pg_locks WHERE relation = 'events'::regclass AND mode = 'RowExclusiveLock' "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)


@dataclass(frozen=True)
class Filter:
    sandbox_id: str | None = None
    root_id: str | None = None
    run: str | None = None
    key_id: str | None = None
    kinds: Collection[str] = ()
    since: int | None = None
    until: int | None = None


def add(db: Connection, row: SandboxRow, kind: str, /, *, took: bool = False, **detail: object) -> None:
    """With `took`, it lasted for as long as the operation that is under way has."""
    about = {"sandbox_id": row.id, "parent_id": row.parent_id, "root_id": row.root_id or row.id, "host_id": row.host_id}
    _add(db, row.team_id, row.run, kind, about | {"duration_ms": elapsed_ms() if took else None}, detail)


def add_of_run(db: Connection, team_id: str, run: str, kind: str, /, **detail: object) -> None:
    _add(db, team_id, run, kind, {}, detail)


def add_of(db: Connection, about: Mapping[str, Any], kind: str, /, **detail: object) -> None:
    """`about` is a row of the lineage."""
    names = ("sandbox_id", "parent_id", "root_id", "host_id")
    _add(db, about["team_id"], about["run"], kind, {name: about[name] for name in names}, detail)


def _add(
    db: Connection, team_id: str, run: str | None, kind: str, about: Mapping[str, object], detail: Mapping[str, object]
) -> None:
    common = {"at": now(), "kind": kind, "team_id": team_id, "key_id": caller_key(), "run": run, "detail": detail}
    db.execute(_INSERT, {**common, **about})


def add_rows(db: Connection, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        db.execute(_INSERT, rows)


def last_id(db: Connection) -> int:
    return db.scalar(select(func.max(events.c.id))) or 0


def writers(db: Connection) -> set[str]:
    """The transactions that may hold an id which they have not yet committed."""
    return set(db.scalars(_WRITERS)) if db.dialect.name == "postgresql" else set()


def between(
    db: Connection, team_id: str, wanted: Filter, after: int, up_to: int, limit: int, *, newest_first: bool
) -> list[Event]:
    query = select(events).where(events.c.team_id == team_id, events.c.id > after, events.c.id <= up_to)
    for name in ("sandbox_id", "root_id", "run", "key_id"):
        if (value := getattr(wanted, name)) is not None:
            query = query.where(events.c[name] == value)
    if wanted.kinds:
        query = query.where(events.c.kind.in_(wanted.kinds))
    if wanted.since is not None:
        query = query.where(events.c.at >= wanted.since)
    if wanted.until is not None:
        query = query.where(events.c.at < wanted.until)
    rows = db.execute(query.order_by(events.c.id.desc() if newest_first else events.c.id).limit(limit))
    return [Event(**row._asdict() | {"at": moment(row.at)}) for row in rows]


def durations(db: Connection, team_id: str, kind: str, limit: int) -> list[tuple[int, float]]:
    """Of the latest of that kind: when, and how many milliseconds."""
    query = select(events.c.at, events.c.duration_ms).where(events.c.team_id == team_id, events.c.kind == kind)
    rows = db.execute(query.order_by(events.c.id.desc()).limit(limit))
    return [(at, milliseconds) for at, milliseconds in rows if milliseconds is not None]


def older_than(db: Connection, before: int, limit: int) -> list[int]:
    return list(db.scalars(select(events.c.id).where(events.c.at < before).limit(limit)))


def forget(db: Connection, ids: Collection[int]) -> None:
    db.execute(delete(events).where(events.c.id.in_(ids)))
