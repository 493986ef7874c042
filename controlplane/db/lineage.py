"""Queries on the tree of sandboxes, which outlives them. Each runs inside its caller's transaction."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, Connection, Float, Row, bindparam, cast, delete, exists, func, insert, select, update

from controlplane.db import events
from controlplane.db.database import SECOND, moment, now
from controlplane.db.pages import Page, Paging, fetch_page
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.schema import lineage, sandboxes
from controlplane.states import State
from ramet.errors import InvalidRequest, NotFound
from ramet.rollout_wire import MAX_LABELS, Marks, Node, Standing

MAX_ANCESTORS = 10_000
_C = lineage.c
_UNCOUNTED_S = cast(func.coalesce(bindparam("now", type_=BigInteger) - _C.running_since, 0), Float) / SECOND
TOTALS = {
    "seconds": _C.seconds + _UNCOUNTED_S,
    "cpu_seconds": _C.cpu_seconds + _UNCOUNTED_S * _C.cpu_count,
    "memory_mb_seconds": _C.memory_mb_seconds + _UNCOUNTED_S * _C.memory_mb,
}
"""Up to the parameter `now`."""
_INSERT = insert(lineage)
_FOLLOW = update(lineage).where(_C.sandbox_id == bindparam("id")).values(TOTALS)
_ROOT = select(_C.root_id).where(_C.sandbox_id == bindparam("id"))
_BY_ID = select(lineage).where(_C.sandbox_id == bindparam("id"), _C.team_id == bindparam("team_id"))
_OWNER = ("team_id", "key_id", "run", "parent_id", "root_id")


@dataclass(frozen=True)
class Filter:
    state: Standing | None = None
    run: str | None = None
    parent_id: str | None = None
    """Empty for those that have none."""


def _present(row: SandboxRow, at: int) -> dict[str, object]:
    has_ended = row.state == State.ENDED
    return {
        "state": "ended" if has_ended else row.shown_as,
        "end_code": row.end_code,
        "host_id": row.host_id,
        "cpu_count": row.cpu_count,
        "memory_mb": row.memory_mb,
        "ended_at": at if has_ended else None,
        "running_since": at if row.state == State.RUNNING else None,
    }


def add(db: Connection, row: SandboxRow) -> None:
    given = {name: getattr(row, name) for name in (*_OWNER, "source")} | {"root_id": row.root_id or row.id}
    first = {"sandbox_id": row.id, "origin": row.origin or "create", "created_at": (at := now()), "labels": {}}
    db.execute(_INSERT, {**given, **first, **dict.fromkeys(TOTALS, 0.0), **_present(row, at)})


def follow(db: Connection, row: SandboxRow) -> None:
    if not db.execute(_FOLLOW, {"id": row.id, "now": (at := now()), **_present(row, at)}).rowcount:
        add(db, row)


def root_of(db: Connection, sandbox_id: str) -> str:
    """One that has been forgotten stands for its own root."""
    return db.scalar(_ROOT, {"id": sandbox_id}) or sandbox_id


def owners(db: Connection, sandbox_ids: Collection[str]) -> dict[str, dict[str, object]]:
    """What an event says of each. One that is still starting is not in the tree yet."""
    found: dict[str, dict[str, object]] = {}
    for table, key in ((lineage, _C.sandbox_id), (sandboxes, sandboxes.c.id)):
        if missing := set(sandbox_ids).difference(found):
            for name, *values in db.execute(select(key, *table.c[_OWNER]).where(key.in_(missing))):
                found[name] = dict(zip(_OWNER, values, strict=True))
    return found


def _row(db: Connection, team_id: str, sandbox_id: str) -> Row[Any]:
    if sandbox_id.isprintable() and (row := db.execute(_BY_ID, {"id": sandbox_id, "team_id": team_id}).first()):
        return row
    raise NotFound(f"There is no record of sandbox {sandbox_id[:100]!r}. `ramet ls --all` shows those on record.")


def _nodes(db: Connection, team_id: str, rows: Sequence[Row[Any]]) -> list[Node]:
    counting = (
        select(_C.parent_id, func.count(), func.avg(_C.reward)).where(_C.origin != "baseline").group_by(_C.parent_id)
    )
    below = db.execute(counting.where(_C.team_id == team_id, _C.parent_id.in_([row.sandbox_id for row in rows])))
    families = {name: {"children": count, "children_reward": mean} for name, count, mean in below}

    def node(row: Row[Any]) -> Node:
        times = {"created_at": moment(row.created_at), "ended_at": row.ended_at and moment(row.ended_at)}
        seconds = row.seconds + ((now() - row.running_since) / SECOND if row.running_since else 0)
        return Node(**row._asdict() | times | {"seconds": round(seconds, 3)} | families.get(row.sandbox_id, {}))

    return list(map(node, rows))


def get(db: Connection, team_id: str, sandbox_id: str) -> Node:
    return _nodes(db, team_id, [_row(db, team_id, sandbox_id)])[0]


def line_of(db: Connection, team_id: str, sandbox_id: str) -> list[Node]:
    """From the earliest ancestor on record down to the sandbox itself."""
    rows = [_row(db, team_id, sandbox_id)]
    while rows[-1].parent_id and len(rows) < MAX_ANCESTORS:
        if (parent := db.execute(_BY_ID, {"id": rows[-1].parent_id, "team_id": team_id}).first()) is None:
            break
        rows.append(parent)
    return _nodes(db, team_id, rows[::-1])


def page(db: Connection, team_id: str, wanted: Filter, paging: Paging) -> Page[Node]:
    query, null = select(lineage).where(_C.team_id == team_id), []
    if wanted.parent_id == "":
        query, null = query.where(_C.parent_id.is_(None)), [_C.parent_id]
    for name in ("state", "run", "parent_id"):
        if value := getattr(wanted, name):
            query = query.where(_C[name] == value)
    found = fetch_page(db, query, _C.created_at, _C.sandbox_id, paging, *null)
    return Page(_nodes(db, team_id, found.items), found.next_token)


def marks_of(db: Connection, team_id: str, sandbox_id: str) -> dict[str, Any]:
    row = db.execute(_BY_ID, {"id": sandbox_id, "team_id": team_id}).first()
    return {"reward": row.reward if row else None, "labels": row.labels if row else {}}


def set_marks(db: Connection, sandbox_id: str, marks: Mapping[str, object]) -> None:
    db.execute(update(lineage).where(_C.sandbox_id == sandbox_id).values(dict(marks)))


def mark(db: Connection, team_id: str, sandbox_id: str, marks: Marks) -> None:
    row, given = _row(db, team_id, sandbox_id), marks.model_dump(exclude_unset=True)
    labels = {name: value for name, value in (row.labels | marks.labels).items() if value is not None}
    if len(labels) > MAX_LABELS:
        raise InvalidRequest(f"A sandbox can have {MAX_LABELS} labels, and this would make {len(labels)}.")
    set_marks(db, sandbox_id, given | {"labels": labels})
    events.add_of(db, row._asdict(), "marked", **given)


def forgettable(db: Connection, before: int, limit: int) -> list[str]:
    """Only leaves, so that no line has a gap."""
    child = lineage.alias()
    has_child = exists().where(child.c.team_id == _C.team_id, child.c.parent_id == _C.sandbox_id)
    return list(db.scalars(select(_C.sandbox_id).where(_C.ended_at < before, ~has_child).limit(limit)))


def forget(db: Connection, sandbox_ids: Collection[str]) -> Sequence[Row[Any]]:
    """Returns them."""
    return db.execute(delete(lineage).where(_C.sandbox_id.in_(sandbox_ids)).returning(lineage)).all()
