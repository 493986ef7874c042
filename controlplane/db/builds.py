"""Queries on builds, which are also their own queue. Each runs inside its caller's transaction."""

import uuid
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from sqlalchemy import Connection, Row, and_, bindparam, case, func, insert, select, update

from controlplane.db.database import now
from controlplane.db.pages import Page, Paging, fetch_page
from controlplane.db.replicas import abandoned
from controlplane.db.schema import builds, template_tags, templates
from ramet.build_wire import BuildFailure, Login, Step
from ramet.errors import RametError
from ramet.image_names import ImageName
from ramet.import_wire import Status
from ramet.wire import Message

LIVE = ""
"""The lane of builds that somebody waits for. An import's lane is its registry."""


class BuildState(StrEnum):
    REQUESTED = "requested"
    """The client is uploading files, and has yet to say what to build."""
    QUEUED = "queued"
    BUILDING = "building"
    READY = "ready"
    ERROR = "error"


UNFINISHED = (BuildState.REQUESTED, BuildState.QUEUED, BuildState.BUILDING)
_SHOWN: dict[BuildState, Status] = {
    BuildState.REQUESTED: "waiting",
    BuildState.QUEUED: "waiting",
    BuildState.BUILDING: "building",
    BuildState.READY: "ready",
    BuildState.ERROR: "error",
}


class Recipe(Message):
    version: Literal[1] = 1
    image: str | None = None
    steps: tuple[Step, ...] = ()
    start_command: str = ""
    ready_command: str = ""
    force: bool = False


@dataclass(frozen=True)
class BuildRow:
    team_id: str
    template_id: str
    tags: list[str]
    """Those that it gets once it is ready."""
    cpu_count: int
    memory_mb: int
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    state: BuildState = BuildState.REQUESTED
    lane: str = LIVE
    disk_mb: int = 0
    max_cpu_count: int | None = None
    max_memory_mb: int | None = None
    min_free_disk_mb: int | None = None
    recipe: Recipe | None = field(default=None, repr=False)
    login: Login | None = field(default=None, repr=False)
    """Erased, like the recipe, when the build ends."""
    failure: BuildFailure | None = None
    source: str | None = None
    """For an import or a first use, which builds an image and no more: that image as it was asked for."""
    image: str | None = None
    """The source by its tag."""
    pinned: str | None = None
    """The source by its digest."""
    snapshot_id: str | None = None
    """What the current attempt makes, and the name of its job. It is set for as long as the host may hold that job."""
    from_snapshot_id: str | None = None
    host_id: str | None = None
    """Of the latest attempt. None for one from before there were several hosts."""
    worker_id: str | None = None
    """The control plane that follows that attempt."""
    attempts: int = 0
    log_count: int = 0
    job_log_count: int = 0
    """How many of the log's lines came from the current attempt's job."""
    created_at: int = field(default_factory=now)
    updated_at: int = field(default_factory=now)

    @property
    def has_ended(self) -> bool:
        return self.state not in UNFINISHED

    @property
    def shown_as(self) -> Status:
        """A live build is queued for no more than a moment."""
        return "building" if (self.state, self.lane) == (BuildState.QUEUED, LIVE) else _SHOWN[self.state]


_MESSAGES: dict[str, type[Message]] = {"recipe": Recipe, "login": Login, "failure": BuildFailure}
_INSERT = insert(builds)
_BY_ID = select(builds).where(builds.c.id == bindparam("id"))
_CHANGE = update(builds).where(builds.c.id == bindparam("build_id")).returning(builds)
_COUNT_BUILD = (
    update(templates)
    .where(templates.c.id == bindparam("template_id"))
    .values(build_count=templates.c.build_count + 1, updated_at=bindparam("now"))
)
_NEWEST = select(builds).where(builds.c.template_id == bindparam("id")).order_by(builds.c.created_at.desc())
_SOME_NEWEST = _NEWEST.limit(bindparam("count"))
# SQLite would scan the table for IS NOT NULL.
_HAS_JOB = builds.c.snapshot_id > ""
_IS_FREE_FOR = (builds.c.worker_id == bindparam("worker_id")) | abandoned(builds.c.worker_id)
_HELD = select(builds.c.snapshot_id, builds.c.id).where(_HAS_JOB, _IS_FREE_FOR)
_TO_TAKE = _BY_ID.where(builds.c.snapshot_id == bindparam("job"), _IS_FREE_FOR)
_HOSTS_OF_JOBS = select(builds.c.host_id).where(_HAS_JOB)
_FIRST = (
    select(builds.c.created_at, builds.c.lane, builds.c.id)
    .where(builds.c.state == BuildState.QUEUED)
    .order_by(builds.c.lane, builds.c.created_at)
    .limit(1)
)
_FIRST_AFTER_LANE = _FIRST.where(builds.c.lane > bindparam("lane"))
_SHOWN_AS = case(
    (and_(builds.c.state == BuildState.QUEUED, builds.c.lane == LIVE), "building"),
    else_=case(_SHOWN, value=builds.c.state),
)
_IMPORTING = select(func.count()).where(builds.c.state == BuildState.BUILDING, builds.c.lane != LIVE)


def load(row: Row[Any]) -> BuildRow:
    values = row._asdict()
    messages: dict[str, Any] = {
        name: values[name] and kind.model_validate(values[name]) for name, kind in _MESSAGES.items()
    }
    values["state"] = BuildState(row.state)
    return BuildRow(**values | messages)


def _stored(values: dict[str, Any]) -> dict[str, Any]:
    return values | {name: values[name].model_dump(mode="json") for name in _MESSAGES if values.get(name)}


def add(db: Connection, row: BuildRow) -> BuildRow:
    db.execute(_INSERT, _stored(vars(row)))
    db.execute(_COUNT_BUILD, {"template_id": row.template_id, "now": row.created_at})
    return row


def get(db: Connection, build_id: str) -> BuildRow | None:
    row = db.execute(_BY_ID, {"id": build_id}).first()
    return load(row) if row else None


def among(db: Connection, team_id: str, build_ids: Collection[str]) -> list[BuildRow]:
    rows = db.execute(select(builds).where(builds.c.id.in_(build_ids)))
    return [load(row) for row in rows if row.team_id == team_id]


def change(db: Connection, build_id: str, **values: Any) -> BuildRow:
    return load(db.execute(_CHANGE, {"build_id": build_id, "updated_at": now()} | _stored(values)).one())


def failure_of(error: RametError, step: str | None = None) -> BuildFailure:
    return BuildFailure(message=str(error), step=step, error_code=error.code, blame=error.blame)


def end(db: Connection, row: BuildRow, failure: BuildFailure | None) -> BuildRow:
    """Its snapshots stay its own until the host has given up its job."""
    source = row.from_snapshot_id if row.snapshot_id else None
    state = BuildState.ERROR if failure else BuildState.READY
    return change(db, row.id, state=state, failure=failure, recipe=None, login=None, from_snapshot_id=source)


def newest(db: Connection, template_id: str, count: int) -> list[BuildRow]:
    return [load(row) for row in db.execute(_SOME_NEWEST, {"id": template_id, "count": count})]


def unfinished(db: Connection, template_id: str) -> list[BuildRow]:
    return [load(row) for row in db.execute(_NEWEST, {"id": template_id}) if row.state in UNFINISHED]


def importing(db: Connection, team_id: str, image: ImageName) -> BuildRow | None:
    """An import or a first use of it that is under way."""
    same = builds.c.pinned == image.by_digest if image.digest else builds.c.image == image.by_tag
    rows = db.execute(select(builds).where(same))
    return next((load(row) for row in rows if row.team_id == team_id and row.state in UNFINISHED), None)


def page(
    db: Connection, template_id: str, shown_as: Collection[str], tags: list[str], paging: Paging
) -> Page[BuildRow]:
    query = select(builds).where(builds.c.template_id == template_id)
    if shown_as:
        query = query.where(_SHOWN_AS.in_(shown_as))
    if tags:
        wanted = (template_tags.c.template_id == template_id, template_tags.c.tag.in_(tags))
        query = query.where(builds.c.id.in_(select(template_tags.c.build_id).where(*wanted)))
    found = fetch_page(db, query, builds.c.created_at, builds.c.id, paging)
    return Page([load(row) for row in found.items], found.next_token)


def page_of_team(db: Connection, team_id: str, paging: Paging) -> Page[tuple[BuildRow, str | None]]:
    """Each with its template's name."""
    found = fetch_page(db, select(builds).where(builds.c.team_id == team_id), builds.c.created_at, builds.c.id, paging)
    named = select(templates.c.id, templates.c.name).where(templates.c.id.in_({row.template_id for row in found.items}))
    names = {row.id: row.name for row in db.execute(named)}
    return Page([(load(row), names.get(row.template_id)) for row in found.items], found.next_token)


def held(db: Connection, worker_id: str) -> dict[str, str]:
    """The jobs that hosts may have and that no other living control plane follows, each with its build."""
    return dict(db.execute(_HELD, {"worker_id": worker_id}).all())


def take_over(db: Connection, build_id: str, job: str, worker_id: str) -> BuildRow | None:
    """None if the job is over, or another's by now."""
    row = db.execute(_TO_TAKE, {"id": build_id, "job": job, "worker_id": worker_id}).first()
    if row is None:
        return None
    return (
        load(row)
        if row.worker_id == worker_id
        else change(db, build_id, worker_id=worker_id, updated_at=row.updated_at)
    )


def as_followed(db: Connection, attempt: BuildRow) -> BuildRow | None:
    """The row as it is now, if it is still of this attempt and of the control plane that follows it."""
    row = get(db, attempt.id)
    return row if row and (row.snapshot_id, row.worker_id) == (attempt.snapshot_id, attempt.worker_id) else None


def jobs_by_host(db: Connection) -> Counter[str | None]:
    return Counter(db.scalars(_HOSTS_OF_JOBS))


def next_in_turn(db: Connection, closed_lanes: Collection[str], max_imports: int) -> BuildRow | None:
    """A live build, else the oldest import that may start. It costs one look-up a lane, however long they are."""
    heads = []
    head = db.execute(_FIRST).first()
    if head and head.lane == LIVE:
        return get(db, head.id)
    if head and db.execute(_IMPORTING).scalar_one() >= max_imports:
        return None
    while head:
        heads += [] if head.lane in closed_lanes else [head]
        head = db.execute(_FIRST_AFTER_LANE, {"lane": head.lane}).first()
    return get(db, min(heads).id) if heads else None


def count_under_way(db: Connection, team_id: str, *, live: bool) -> int:
    started = builds.c.state.in_((BuildState.QUEUED, BuildState.BUILDING))
    lane = builds.c.lane == LIVE if live else builds.c.lane > LIVE
    return db.execute(select(func.count()).where(started, lane, builds.c.team_id == team_id)).scalar_one()


def imports_under_way(db: Connection, team_id: str, count: int) -> list[BuildRow]:
    started = builds.c.state.in_((BuildState.QUEUED, BuildState.BUILDING))
    query = select(builds).where(started, builds.c.lane > LIVE, builds.c.team_id == team_id).limit(count)
    return [load(row) for row in db.execute(query)]
