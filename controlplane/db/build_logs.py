"""Queries on the logs of builds. Each runs inside its caller's transaction."""

from collections.abc import Sequence
from typing import Any, get_args

from sqlalchemy import Connection, Select, insert, select

from controlplane.db import builds
from controlplane.db.builds import BuildRow
from controlplane.db.database import now
from controlplane.db.schema import build_logs
from ramet.wire import Level, LogLine

LEVELS = get_args(Level)


def append(db: Connection, row: BuildRow, entries: Sequence[LogLine], **changes: Any) -> BuildRow:
    owner = {"build_id": row.id, "team_id": row.team_id}
    if numbered := [owner | vars(entry) | {"number": n} for n, entry in enumerate(entries, row.log_count)]:
        db.execute(insert(build_logs), numbered)
    return builds.change(db, row.id, log_count=row.log_count + len(entries), **changes)


def warn(db: Connection, row: BuildRow, message: str, **changes: Any) -> BuildRow:
    return append(db, row, [LogLine(at=now(), level="warn", message=message)], **changes)


def _at_least(build_id: str, level: Level) -> Select[Any]:
    wanted = (build_logs.c.build_id == build_id, build_logs.c.level.in_(LEVELS[LEVELS.index(level) :]))
    return select(*build_logs.c["at", "level", "message"]).where(*wanted)


def from_offset(db: Connection, build_id: str, level: Level, offset: int, limit: int) -> list[LogLine]:
    """The offset counts the lines of that level and above."""
    query = _at_least(build_id, level).order_by(build_logs.c.number).limit(limit)
    query = query.where(build_logs.c.number >= offset) if level == "debug" else query.offset(offset)
    return [LogLine(**row._asdict()) for row in db.execute(query)]


def from_time(db: Connection, build_id: str, level: Level, at: int | None, forward: bool, limit: int) -> list[LogLine]:
    query = _at_least(build_id, level).order_by(build_logs.c.number if forward else build_logs.c.number.desc())
    if at is not None:
        query = query.where(build_logs.c.at >= at if forward else build_logs.c.at <= at)
    return [LogLine(**row._asdict()) for row in db.execute(query.limit(limit))]
