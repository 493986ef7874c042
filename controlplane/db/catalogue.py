"""Queries on snapshots, and on the templates that name them. Each runs inside its caller's transaction.

A snapshot's row is written before the host is asked to make it and removed after the host has deleted it, so no
crash leaves a snapshot that nothing knows of.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Select, delete, exists, insert, or_, select

from controlplane.db.database import now
from controlplane.db.pages import Page, Paging, fetch_page
from controlplane.db.schema import SYSTEM_TEAM, sandboxes, snapshots, template_tags, templates
from controlplane.names import DEFAULT_TAG, Reference
from ramet.errors import InvalidRequest, NotFound
from ramet.ids import new_id
from ramet.wire import Resources


@dataclass(frozen=True)
class Tagged:
    """One tag of one template, with its snapshot."""

    template_id: str
    team_id: str
    name: str | None
    tag: str
    created_at: int
    snapshot_id: str
    host_id: str
    has_memory: bool
    cpu_count: int
    memory_mb: int
    disk_mb: int

    @property
    def full_name(self) -> str:
        return f"{self.team_id}/{self.name}:{self.tag}" if self.name else f"{self.template_id}:{self.tag}"


def _tagged() -> Select[Any]:
    return (
        select(*template_tags.c["template_id", "team_id", "tag", "created_at", "snapshot_id"], templates.c.name)
        .add_columns(*snapshots.c["host_id", "has_memory", "cpu_count", "memory_mb", "disk_mb"])
        .join_from(template_tags, templates, template_tags.c.template_id == templates.c.id)
        .join_from(template_tags, snapshots, template_tags.c.snapshot_id == snapshots.c.id)
    )


def _matching(team_id: str, reference: Reference) -> Select[Any]:
    visible = {team_id, SYSTEM_TEAM} & ({reference.team} if reference.team else {team_id, SYSTEM_TEAM})
    named = or_(templates.c.name == reference.name, templates.c.id == reference.name)
    query = _tagged().where(templates.c.team_id.in_(visible), named)
    return query.where(template_tags.c.tag == reference.tag) if reference.tag else query


@lru_cache(maxsize=256)  # Every create asks, and need not build the query again.
def _exactly(team_id: str, reference: Reference) -> Select[Any]:
    return _matching(team_id, reference).where(template_tags.c.tag == (reference.tag or DEFAULT_TAG))


def resolve(db: Connection, team_id: str, text: str) -> Tagged:
    reference = Reference.parse(text)
    if reference and (row := db.execute(_exactly(team_id, reference)).first()):
        return Tagged(**row._asdict())
    raise NotFound(f"There is no template or snapshot {text[:200]!r}. Use 'base', or the id of a snapshot.")


def add_snapshot(
    db: Connection, snapshot_id: str, team_id: str, host_id: str, size: Resources, has_memory: bool
) -> None:
    if not db.scalar(select(exists().where(snapshots.c.id == snapshot_id))):
        values = {"id": snapshot_id, "team_id": team_id, "host_id": host_id, "has_memory": has_memory}
        db.execute(insert(snapshots).values(values | size.model_dump()))


def check_name_is_free(db: Connection, reference: Reference) -> None:
    if db.scalar(select(exists().where(templates.c.team_id == SYSTEM_TEAM, templates.c.name == reference.name))):
        raise InvalidRequest(f"The name {reference.name!r} belongs to a built-in template. Choose another.")


def tag(
    db: Connection, team_id: str, reference: Reference | None, snapshot_id: str, sandbox_id: str | None
) -> tuple[Tagged, list[str]]:
    """Point a name, or a new nameless template, at a snapshot. Also returns the snapshot it pointed at before."""
    name, label = (reference.name, reference.tag or DEFAULT_TAG) if reference else (None, DEFAULT_TAG)
    own = select(templates.c.id).where(templates.c.team_id == team_id)
    template_id = name and db.scalar(own.where(or_(templates.c.name == name, templates.c.id == name)))
    if not template_id:
        template_id = new_id()
        db.execute(insert(templates).values(id=template_id, team_id=team_id, name=name))
    same = (template_tags.c.template_id == template_id, template_tags.c.tag == label)
    replaced = list(db.scalars(delete(template_tags).where(*same).returning(template_tags.c.snapshot_id)))
    values = {"snapshot_id": snapshot_id, "sandbox_id": sandbox_id, "created_at": now()}
    db.execute(insert(template_tags).values(template_id=template_id, tag=label, team_id=team_id, **values))
    return Tagged(**db.execute(_tagged().where(*same)).one()._asdict()), replaced


def untag(db: Connection, team_id: str, text: str) -> list[str]:
    """Remove the tag that `text` names, or every tag if it names none. Returns the snapshots they pointed at."""
    reference = Reference.parse(text)
    rows = db.execute(_matching(team_id, reference)).all() if reference else []
    if not rows:
        raise NotFound(f"There is no snapshot {text[:200]!r}.")
    for row in rows:
        if row.team_id != team_id:
            raise InvalidRequest(f"{row.name} is a built-in template, and cannot be deleted.")
        of_template = template_tags.c.template_id == row.template_id
        db.execute(delete(template_tags).where(of_template, template_tags.c.tag == row.tag))
        db.execute(delete(templates).where(templates.c.id == row.template_id, ~exists().where(of_template)))
    return [row.snapshot_id for row in rows]


def page(db: Connection, team_id: str, sandbox_id: str | None, name: str | None, paging: Paging) -> Page[Tagged]:
    reference = Reference.parse(name) if name else None
    if name and not reference:
        return Page([], None)
    query = (_matching(team_id, reference) if reference else _tagged()).where(template_tags.c.team_id == team_id)
    if sandbox_id:
        query = query.where(template_tags.c.sandbox_id == sandbox_id)
    found = fetch_page(db, query, template_tags.c.created_at, template_tags.c.snapshot_id, paging)
    return Page([Tagged(**row._asdict()) for row in found.items], found.next_token)


def unused(db: Connection, among: Collection[str] | None, busy: Collection[str]) -> list[str]:
    """Snapshots that nothing refers to or is working on. Nothing can come to refer to one again."""
    users = (template_tags.c.snapshot_id, sandboxes.c.snapshot_id, sandboxes.c.next_snapshot_id)
    query = select(snapshots.c.id).where(*(~exists().where(c == snapshots.c.id) for c in users))
    found = db.scalars(query if among is None else query.where(snapshots.c.id.in_(among)))
    return [snapshot_id for snapshot_id in found if snapshot_id not in busy]


def forget_snapshot(db: Connection, snapshot_id: str) -> None:
    db.execute(delete(snapshots).where(snapshots.c.id == snapshot_id))
