"""Clears away old builds and what else they leave, a little in each transaction so that no request waits long."""

from sqlalchemy import Connection, delete, exists, select, update

from controlplane.db import builds, templates, upload_grants
from controlplane.db.builds import BuildState
from controlplane.db.database import SECOND, now
from controlplane.db.schema import build_logs, template_tags
from controlplane.db.schema import builds as table
from controlplane.plane import Plane
from ramet.build_wire import BuildCancelled

DAY = 24 * 3600 * SECOND
BATCH = 100


def _end_unstarted(db: Connection, before: int) -> int:
    query = select(table).where(table.c.state == BuildState.REQUESTED, table.c.created_at < before)
    rows = db.execute(query.limit(BATCH)).all()
    for row in rows:
        builds.end(db, builds.load(row), builds.failure_of(BuildCancelled("Its client did not start it within a day.")))
    return len(rows)


def _forget_old(db: Connection, before: int) -> int:
    """A build that has a tag loses only its log."""
    tagged = exists().where(template_tags.c.build_id == table.c.id)
    old = (table.c.state.not_in(builds.UNFINISHED), table.c.snapshot_id.is_(None), table.c.updated_at < before)
    query = select(table.c.id, table.c.team_id, table.c.template_id).where(*old, (table.c.log_count > 0) | ~tagged)
    rows = db.execute(query.limit(BATCH)).all()
    ids = [row.id for row in rows]
    db.execute(delete(build_logs).where(build_logs.c.build_id.in_(ids)))
    db.execute(update(table).where(table.c.id.in_(ids)).values(log_count=0))
    db.execute(delete(table).where(table.c.id.in_(ids), ~tagged))
    for row in rows:
        has_tags = db.scalar(select(exists().where(template_tags.c.template_id == row.template_id)))
        template = templates.own(db, row.team_id, row.template_id)
        if template and not has_tags and not builds.newest(db, template.id, 1):
            templates.remove(db, template)
    return len(rows)


async def tidy(plane: Plane) -> None:
    run = plane.database.run_unsynced
    await run(upload_grants.forget_expired)
    for step, age in ((_end_unstarted, DAY), (_forget_old, plane.settings.build_history_days * DAY)):
        while await run(step, now() - age) == BATCH:
            pass
