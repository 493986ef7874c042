"""Templates that are an image and no more: those that are imported, and those that a create is first to ask for."""

from dataclasses import replace

from sqlalchemy import Connection

from controlplane.db import builds, catalogue, templates
from controlplane.db.builds import LIVE, BuildRow, BuildState, Recipe
from controlplane.db.database import now
from controlplane.db.templates import TemplateRow
from controlplane.names import DEFAULT_TAG, Reference
from controlplane.templates.building import Size, check_room
from ramet.build_wire import ARCHIVE_SCHEME, BuildCancelled, Login
from ramet.config import Settings
from ramet.errors import InvalidRequest, NotFound, OverLimit, RametError
from ramet.image_names import ImageName
from ramet.import_wire import Entry, Import

ARCHIVE_LANE = "archives"

Outcome = tuple[str, BuildRow] | RametError
"""The name that the template has or will have, and its build."""


def _is_of(row: BuildRow, source: str, wanted: Import) -> bool:
    sizes = ((wanted.cpu_count, row.cpu_count), (wanted.memory_mb, row.memory_mb))
    return row.source == source and all(asked in (None, has) for asked, has in sizes)


def _earlier(db: Connection, template: TemplateRow, label: str, source: str, wanted: Import) -> BuildRow | None:
    for row in builds.unfinished(db, template.id):
        if row.tags == [label] and _is_of(row, source, wanted):
            return row
    tagged = None if wanted.refresh else catalogue.get(db, template.id, label)
    built = builds.get(db, tagged.build_id) if tagged and tagged.build_id else None
    return built if built and _is_of(built, source, wanted) else None


def _join(db: Connection, row: BuildRow, lane: str, login: Login | None) -> BuildRow:
    """A later request may bring a fresher login, or be in more of a hurry."""
    lane, login = lane if lane == LIVE else row.lane, login or row.login
    if row.has_ended or (lane, login) == (row.lane, row.login):
        return row
    return builds.change(db, row.id, lane=lane, login=login)


def enqueue(
    db: Connection, settings: Settings, team_id: str, wanted: Import, entry: Entry, has_room: bool = True
) -> tuple[str, BuildRow]:
    """Repeatable. If it raises a RametError, it has changed nothing."""
    image = None if entry.image.startswith(ARCHIVE_SCHEME) else ImageName.of(entry.image)
    if entry.name:
        reference = Reference.for_naming(entry.name, team_id)
        catalogue.check_name_is_free(db, reference)
    elif image:
        reference = Reference.for_image(image)
    else:
        raise InvalidRequest("An archive needs a name for its template.")
    label, source = reference.tag or DEFAULT_TAG, str(image or entry.image)
    name = f"{reference.name}:{label}".removesuffix(f":{DEFAULT_TAG}")
    lane = LIVE if wanted.live else image.registry if image else ARCHIVE_LANE
    given = wanted.logins.get(image.registry) if image else None
    login = Login(username=given.username, password=given.password) if given else None

    template = templates.own(db, team_id, reference.name)
    if template and (earlier := _earlier(db, template, label, source, wanted)):
        return name, _join(db, earlier, lane, login)
    if wanted.look_only:
        raise NotFound("It has not been imported.")
    if wanted.live:
        check_room(db, settings, team_id)
    elif not has_room:
        raise OverLimit(f"Up to {settings.max_queued_imports} imports may wait (RAMET_MAX_QUEUED_IMPORTS).")
    template = template or templates.ensure(db, team_id, reference.name)
    row = Size(wanted.cpu_count, wanted.memory_mb).new_build(settings, template, [label])
    row = replace(row, state=BuildState.QUEUED, lane=lane, recipe=Recipe(image=source), login=login, source=source)
    return name, builds.add(db, replace(row, image=image.by_tag, pinned=image.by_digest) if image else row)


def enqueue_some(
    db: Connection, settings: Settings, team_id: str, wanted: Import, entries: list[Entry], room: int
) -> tuple[list[Outcome], int]:
    """Also returns for how many more the queue has room."""
    outcomes: list[Outcome] = []
    for entry in entries:
        began = now()
        try:
            name, row = enqueue(db, settings, team_id, wanted, entry, room > 0)
        except RametError as error:
            outcomes.append(error)
        else:
            outcomes.append((name, row))
            room -= row.created_at >= began
    return outcomes, room


def cancel_some(db: Connection, team_id: str, count: int) -> int:
    rows = builds.imports_under_way(db, team_id, count)
    for row in rows:
        builds.end(db, row, builds.failure_of(BuildCancelled("The import was cancelled.")))
    return len(rows)
