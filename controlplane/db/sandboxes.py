"""Queries on sandboxes. Each runs inside a transaction that its caller opened."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    and_,
    bindparam,
    delete,
    exists,
    func,
    insert,
    or_,
    select,
    update,
)

from controlplane.db import events, transitions
from controlplane.db.database import moment, now
from controlplane.db.pages import Page, Paging, fetch_page
from controlplane.db.sandbox_row import SandboxRow
from controlplane.db.schema import sandbox_labels, sandboxes, snapshots
from controlplane.options import Options
from controlplane.states import NEXT, SHOWN_AS, UNDER_WAY, State
from ramet.blame import IN_TRANSIT, End
from ramet.network_policy import NetworkPolicy

# Building a statement takes CPU time, so those of every create and every poll are built once.
_INSERT = insert(sandboxes)
_BY_ID = select(sandboxes).where(sandboxes.c.id == bindparam("id"))
_IN_STATES = select(sandboxes).where(sandboxes.c.state.in_(bindparam("states", expanding=True)))
_RUNNING = select(sandboxes).where(sandboxes.c.state == State.RUNNING)
_OVERDUE = _RUNNING.where(sandboxes.c.ends_at <= bindparam("now"))
_EXPIRED = select(sandboxes).where(sandboxes.c.expires_at <= bindparam("now"), sandboxes.c.state == State.PAUSED)
_UNCONFIRMED = _RUNNING.where(sandboxes.c.network_unconfirmed.is_(True))
_IN_TRANSIT = func.coalesce(sandboxes.c.end_code, "").in_(IN_TRANSIT)
_COMPARED = ("id", "state", "epoch")
_SET_IF_SAME = (
    update(sandboxes)
    .where(*(sandboxes.c[name] == bindparam(f"seen_{name}") for name in _COMPARED))
    .returning(sandboxes)
)


@dataclass(frozen=True)
class Filter:
    shown_as: Collection[str] = ("running", "paused")
    metadata: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None
    started_after: int | None = None


def _load(row: Row[Any]) -> SandboxRow:
    # A stored policy was checked when it came in. Its lists can be long, and the reconciler reads every row often.
    stored: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in row.network.items()
    }
    columns: dict[str, Any] = {"state": State(row.state), "network": NetworkPolicy.model_construct(None, **stored)}
    columns["options"] = Options(**row.options)
    return SandboxRow(**row._asdict() | columns)


def _fetch(db: Connection, query: Select[Any], **parameters: object) -> list[SandboxRow]:
    return [_load(row) for row in db.execute(query, parameters)]


def add(db: Connection, rows: Sequence[SandboxRow]) -> None:
    db.execute(
        _INSERT,
        [vars(row) | {"network": row.network.model_dump(), "options": row.options.model_dump()} for row in rows],
    )
    labels = [
        {"sandbox_id": row.id, "team_id": row.team_id, "key": key, "value": value}
        for row in rows
        for key, value in row.metadata.items()
    ]
    if labels:
        db.execute(insert(sandbox_labels), labels)


def get(db: Connection, sandbox_id: str) -> SandboxRow | None:
    return next(iter(_fetch(db, _BY_ID, id=sandbox_id)), None)


def by_idempotency_key(db: Connection, team_id: str, key: str) -> SandboxRow | None:
    query = select(sandboxes).where(sandboxes.c.team_id == team_id, sandboxes.c.idempotency_key == key)
    return next(iter(_fetch(db, query)), None)


def paused_with_memory(db: Connection, row: SandboxRow) -> bool:
    return bool(db.scalar(select(snapshots.c.has_memory).where(snapshots.c.id == row.snapshot_id)))


def _compare_and_set(db: Connection, row: SandboxRow, values: Mapping[str, object]) -> SandboxRow | None:
    seen = {f"seen_{name}": getattr(row, name) for name in _COMPARED}
    changed = db.execute(_SET_IF_SAME, {**seen, **values}).first()
    return _load(changed) if changed else None


def move(db: Connection, row: SandboxRow, to: State, /, **values: object) -> SandboxRow | None:
    """Change state, unless the sandbox has left the state or the epoch in which `row` saw it."""
    if to not in NEXT[row.state]:
        raise AssertionError(f"A sandbox cannot go from {row.state} to {to}.")
    settled = {} if to in UNDER_WAY else {"worker_id": None}
    moved = _compare_and_set(db, row, {"state": to, "epoch": row.epoch + (to == State.RESUMING), **settled, **values})
    if moved and to not in UNDER_WAY:
        transitions.record(db, row, moved)
    return moved


def end(db: Connection, row: SandboxRow, reason: str, code: End) -> SandboxRow | None:
    cleared = dict.fromkeys(("snapshot_id", "next_snapshot_id", "checkpoint_id", "expires_at"))
    return move(db, row, State.ENDED, end_reason=reason, end_code=code, ends_at=now(), **cleared)


def change(db: Connection, row: SandboxRow, /, **values: object) -> SandboxRow | None:
    """Like `move`, within a state."""
    return _compare_and_set(db, row, values)


def set_down(db: Connection, row: SandboxRow, /, **values: object) -> SandboxRow | None:
    """Have it paused with no capture. It may be paused already."""
    if row.state != State.PAUSED:
        return move(db, row, State.PAUSED, **values)
    if changed := change(db, row, **values):
        transitions.record(db, row, changed)
    return changed


def add_paused(db: Connection, row: SandboxRow) -> None:
    """One that has never run."""
    add(db, [row])
    transitions.begin(db, row)


def set_end(db: Connection, row: SandboxRow, ends_at: int) -> SandboxRow | None:
    if changed := change(db, row, ends_at=ends_at):
        events.add(db, changed, "timeout_set", ends_at=moment(ends_at).isoformat())
    return changed


def set_base(db: Connection, sandbox_id: str, snapshot_id: str) -> None:
    db.execute(update(sandboxes).where(sandboxes.c.id == sandbox_id).values(base_id=snapshot_id))


def extend(db: Connection, row: SandboxRow, ends_at: int) -> SandboxRow | None:
    current = get(db, row.id)
    return set_end(db, row, max(current.ends_at, ends_at)) if current else None


def propose_network(db: Connection, row: SandboxRow, policy: NetworkPolicy) -> NetworkPolicy | None:
    """Returns the policy that it replaces, or None if the sandbox has left the state in which `row` saw it."""
    before = get(db, row.id)
    changed = _compare_and_set(db, row, {"network": policy.model_dump(), "network_unconfirmed": True})
    if changed:
        events.add(db, changed, "network_set", **policy.model_dump(mode="json"))
    return before.network if before and changed else None


def confirm_network(db: Connection, sandbox_id: str, enforced: NetworkPolicy) -> None:
    """Note what the host now enforces, which may have overtaken a later change by another control plane."""
    if row := get(db, sandbox_id):
        _compare_and_set(db, row, {"network_unconfirmed": row.network != enforced})


def withdraw_network(db: Connection, sandbox_id: str, refused: NetworkPolicy, previous: NetworkPolicy) -> None:
    """It stays unconfirmed, since a resume may have taken the refused policy meanwhile."""
    if (row := get(db, sandbox_id)) and row.network == refused:
        _compare_and_set(db, row, {"network": previous.model_dump(), "network_unconfirmed": True})
        events.add(db, row, "network_set", **previous.model_dump(mode="json"))


def with_unconfirmed_network(db: Connection) -> list[SandboxRow]:
    return _fetch(db, _UNCONFIRMED)


def in_states(db: Connection, states: Collection[State]) -> list[SandboxRow]:
    return _fetch(db, _IN_STATES, states=list(states))


def of_run(db: Connection, team_id: str, run: str, states: Collection[State]) -> list[SandboxRow]:
    return _fetch(db, _IN_STATES.where(sandboxes.c.team_id == team_id, sandboxes.c.run == run), states=list(states))


def end_overdue(db: Connection) -> tuple[list[SandboxRow], list[SandboxRow]]:
    """Returns those that it ended, as they were, and those that are to be paused instead."""
    ended, to_pause = list[SandboxRow](), list[SandboxRow]()
    for row in _fetch(db, _OVERDUE, now=now()):
        if row.options.pause_on_timeout:
            to_pause.append(row)
        elif end(db, row, "it reached its timeout", End.TIMED_OUT):
            ended.append(row)
    expired = _fetch(db, _EXPIRED, now=now())
    return ended + [row for row in expired if end(db, row, "its paused retention ran out", End.EXPIRED)], to_pause


def forget_ended(db: Connection, before: int) -> None:
    db.execute(delete(sandboxes).where(sandboxes.c.state == State.ENDED, sandboxes.c.ends_at < before))


def page(db: Connection, team_id: str, wanted: Filter, paging: Paging) -> Page[SandboxRow]:
    states = [state for state, shown in SHOWN_AS.items() if shown in wanted.shown_as]
    shown: ColumnElement[bool] = sandboxes.c.state.in_(states)
    if "paused" not in wanted.shown_as:
        shown = or_(shown, and_(sandboxes.c.state.in_((State.PAUSED, State.RESUMING)), _IN_TRANSIT))
    elif "running" not in wanted.shown_as:
        shown = and_(shown, ~_IN_TRANSIT)
    query = select(sandboxes).where(sandboxes.c.team_id == team_id, shown)
    for key, value in wanted.metadata.items():
        label = (sandbox_labels.c.key == key, sandbox_labels.c.value == value)
        query = query.where(exists().where(sandbox_labels.c.sandbox_id == sandboxes.c.id, *label))
    if wanted.template:
        query = query.where(or_(*(sandboxes.c[name] == wanted.template for name in ("template_id", "template_name"))))
    if wanted.started_after is not None:
        query = query.where(sandboxes.c.started_at >= wanted.started_after)
    found = fetch_page(db, query, sandboxes.c.started_at, sandboxes.c.id, paging)
    return Page([_load(row) for row in found.items], found.next_token)
