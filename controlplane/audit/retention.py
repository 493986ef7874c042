"""Deletes the events and the lineage that are older than the retention."""

from collections.abc import Collection

from sqlalchemy import Connection

from controlplane.db import events, lineage, runs
from controlplane.db.database import SECOND, Database, now

DAY_S = 24 * 3600
BATCH = 1000
"""Others get their turn at the database in between."""


def _forget_nodes(db: Connection, sandbox_ids: Collection[str]) -> None:
    runs.keep_totals(db, lineage.forget(db, sandbox_ids))


async def forget_the_old(database: Database, days: float) -> None:
    before = now() - int(days * DAY_S * SECOND)
    while ids := await database.read(events.older_than, before, BATCH):
        await database.run_unsynced(events.forget, ids)
    while names := await database.read(lineage.forgettable, before, BATCH):
        await database.run_unsynced(_forget_nodes, names)
