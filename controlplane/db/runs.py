"""Queries on runs. Each runs inside its caller's transaction."""

from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, case, delete, func, insert, or_, select, update

from controlplane.db import events, lineage, quotas, schema
from controlplane.db.database import deadline, moment, now
from controlplane.db.pages import Page, Paging, fetch_page
from controlplane.db.schema import runs
from ramet.errors import Conflict, NotFound
from ramet.rollout_wire import Closing, RunOptions, RunUsage, RunView
from ramet.wire import Resources

OPEN, EXPIRED = "open", "expired"
_BY_NAME = select(runs).where(runs.c.team_id == bindparam("team_id"), runs.c.name == bindparam("name"))
_DUE = select(runs).where(or_(runs.c.closing.in_(("pause", "kill")), runs.c.lease_ends_at <= bindparam("now")))
_NODES = schema.lineage.c
_USAGE = select(
    func.count().label("sandboxes"),
    *(func.count(case((_NODES.state == state, 1))).label(state) for state in ("running", "paused")),
    *(func.coalesce(func.sum(total), 0).label(name) for name, total in lineage.TOTALS.items()),
    func.count(_NODES.reward).label("rewards"),
    func.coalesce(func.sum(_NODES.reward), 0).label("reward_sum"),
).where(
    _NODES.team_id == bindparam("team_id"),
    _NODES.run == bindparam("name"),
    _NODES.created_at >= bindparam("since"),  # The name may have been another run's.
    _NODES.origin != "group",
)


class RunClosed(Conflict):
    code = "run_closed"


def _is(team_id: str, name: str) -> ColumnElement[bool]:
    return (runs.c.team_id == team_id) & (runs.c.name == name)


def _set(db: Connection, row: Row[Any], **values: object) -> None:
    db.execute(update(runs).where(_is(row.team_id, row.name)).values(values))


def find(db: Connection, team_id: str, name: str) -> Row[Any] | None:
    return db.execute(_BY_NAME, {"team_id": team_id, "name": name}).first()


def require(db: Connection, team_id: str, name: str) -> Row[Any]:
    if row := find(db, team_id, name):
        return row
    raise NotFound(f"There is no run {name!r}. `ramet runs ls` shows the runs.")


def _ensure(db: Connection, team_id: str, name: str) -> Row[Any]:
    if row := find(db, team_id, name):
        return row
    db.execute(insert(runs).values(team_id=team_id, name=name, created_at=now(), state=OPEN, on_expiry="pause"))
    return require(db, team_id, name)


def _closed(row: Row[Any]) -> RunClosed:
    why = "its lease ran out" if row.state == EXPIRED else f"it was {row.state}"
    return RunClosed(f"The run {row.name} is closed, as {why}. `ramet runs open {row.name}` opens it again.")


def admit(db: Connection, team_id: str, name: str | None, sizes: Collection[Resources], *, is_new: bool = True) -> None:
    """Call it in the transaction that starts sandboxes, before it does. A closed run's old ones may be resumed."""
    if name is None:
        return
    row = _ensure(db, team_id, name)
    if row.closing or (is_new and row.state != OPEN):
        raise _closed(row)
    quotas.check_run(db, team_id, name, (row.max_sandboxes, row.max_memory_mb, row.max_cpu_count), sizes)


def open_run(db: Connection, team_id: str, name: str, options: RunOptions) -> None:
    row, given = _ensure(db, team_id, name), options.model_dump(exclude_unset=True)
    if row.closing == "kill":
        raise RunClosed(f"The sandboxes of the run {name} are still being killed. Open it once they are gone.")
    _set(db, row, state=OPEN, closing=None, lease_ends_at=deadline(given.get("lease_s", row.lease_s)), **given)
    events.add_of_run(db, team_id, name, "run_opened", **given)


def renew(db: Connection, team_id: str, name: str) -> None:
    if (row := require(db, team_id, name)).state != OPEN:
        raise _closed(row)
    _set(db, row, lease_ends_at=deadline(row.lease_s))


def close(db: Connection, team_id: str, name: str, action: Closing, state: str | None = None) -> None:
    row = require(db, team_id, name)
    action = "kill" if row.closing == "kill" else action
    state = state or ("killed" if action == "kill" else "paused")
    _set(db, row, state=state, closing=action, lease_ends_at=None)
    events.add_of_run(db, team_id, name, "run_closed", state=state, action=action)


def due(db: Connection) -> list[Row[Any]]:
    """Those that are closing, or whose lease has run out."""
    return list(db.execute(_DUE, {"now": now()}))


def expire(db: Connection, seen: Row[Any]) -> bool:
    """Unless it was renewed meanwhile."""
    row = find(db, seen.team_id, seen.name)
    if row is None or row.lease_ends_at != seen.lease_ends_at:
        return False
    close(db, row.team_id, row.name, row.on_expiry, EXPIRED)
    return True


def finish_closing(db: Connection, row: Row[Any]) -> None:
    _set(db, row, closing=None)


def remove(db: Connection, team_id: str, name: str) -> None:
    db.execute(delete(runs).where(_is(team_id, name)))
    events.add_of_run(db, team_id, name, "run_deleted")


def keep_totals(db: Connection, nodes: Iterable[Row[Any]]) -> None:
    """Of sandboxes that the lineage forgets."""
    for node in nodes:
        if node.run and node.origin != "group":
            more = {name: getattr(node, name) for name in lineage.TOTALS}
            more |= {"sandboxes": 1, "rewards": int(node.reward is not None), "reward_sum": node.reward or 0}
            counted = update(runs).where(_is(node.team_id, node.run), runs.c.created_at <= node.created_at)
            db.execute(counted.values({name: runs.c[name] + value for name, value in more.items()}))


def _view(db: Connection, row: Row[Any]) -> RunView:
    known = db.execute(_USAGE, {"team_id": row.team_id, "name": row.name, "since": row.created_at, "now": now()}).one()
    used = {name: value + getattr(row, name, 0) for name, value in known._asdict().items()}
    usage = RunUsage(**used, mean_reward=used["reward_sum"] / used["rewards"] if used["rewards"] else None)
    times = {"created_at": moment(row.created_at), "lease_ends_at": row.lease_ends_at and moment(row.lease_ends_at)}
    return RunView(**row._asdict() | times, usage=usage)


def view(db: Connection, team_id: str, name: str) -> RunView:
    return _view(db, require(db, team_id, name))


def page(db: Connection, team_id: str, paging: Paging) -> Page[RunView]:
    found = fetch_page(db, select(runs).where(runs.c.team_id == team_id), runs.c.created_at, runs.c.name, paging)
    return Page([_view(db, row) for row in found.items], found.next_token)
