"""Reads the audit trail in the order of its ids, so that a reader who follows it misses nothing."""

import asyncio
import time
from collections.abc import AsyncIterator

from controlplane.db import events
from controlplane.db.database import Database
from ramet.audit_wire import Event, Events

WRITERS_POLL_S = 0.01
FOLLOW_POLL_S = 0.25
EXPORT_PAGE = 1000


async def horizon(database: Database) -> int:
    """An id up to which every event that there will ever be is committed.

    PostgreSQL gives out ids before their transactions commit, and those commit in any order. Whoever holds a lower one
    than the last took the table's lock before that, so it is enough to outwait those who have the lock now.
    """
    last, writers = await database.glance(lambda db: (events.last_id(db), events.writers(db)))
    while writers:
        await asyncio.sleep(WRITERS_POLL_S)
        writers &= await database.glance(events.writers)
    return last


async def forward(
    database: Database, team_id: str, wanted: events.Filter, after: int, limit: int, wait_s: float = 0
) -> Events:
    deadline = time.monotonic() + wait_s
    while True:
        last = await horizon(database)
        found = await database.read(events.between, team_id, wanted, after, last, limit + 1, newest_first=False)
        if len(found) > limit:
            return Events(events=found[:limit], cursor=found[limit - 1].id, has_more=True)
        after = max(after, last)
        if found or time.monotonic() >= deadline:
            return Events(events=found, cursor=after, has_more=False)
        await asyncio.sleep(FOLLOW_POLL_S)


async def backward(database: Database, team_id: str, wanted: events.Filter, before: int | None, limit: int) -> Events:
    last = await horizon(database) if before is None else before - 1
    found = await database.read(events.between, team_id, wanted, 0, last, limit + 1, newest_first=True)
    return Events(events=found[:limit], cursor=found[:limit][-1].id if found else 0, has_more=len(found) > limit)


async def pages(database: Database, team_id: str, wanted: events.Filter) -> AsyncIterator[list[Event]]:
    """All that there is at the start."""
    after, last = 0, await horizon(database)
    while found := await database.read(events.between, team_id, wanted, after, last, EXPORT_PAGE, newest_first=False):
        yield found
        after = found[-1].id
